"""One module per subcommand. Each imports torch only once it runs, so --help is instant."""
