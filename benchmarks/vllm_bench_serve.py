"""`vllm bench serve`. The CPU build's `vllm` command fails on its own package name."""

from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

if __name__ == "__main__":
    serve.add_cli_args(parser := FlexibleArgumentParser())
    serve.main(parser.parse_args())
