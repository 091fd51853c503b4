from chiasm.cli.commands import main

main()
