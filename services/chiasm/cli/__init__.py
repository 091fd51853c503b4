"""The command line: how its words become a service's settings, or a call of a tool."""
