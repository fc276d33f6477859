"""What a finished run's models are used for: export, prediction, and adapting to a newcomer."""
