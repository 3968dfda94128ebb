"""The jobs that users call. Each checks its arguments, runs a method and returns a Result."""
