"""The loop around the step: epochs, validation, stopping and reporting."""
