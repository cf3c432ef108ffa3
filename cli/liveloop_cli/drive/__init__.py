"""`liveloop drive`: a file of prompts as traffic."""
