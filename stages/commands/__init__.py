"""One module per command. Each has a `main(arguments)`, and is imported only when it is called."""
