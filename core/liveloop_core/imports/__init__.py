"""Learning from what a policy has not served itself, or has to learn again: files, jobs and their rows."""
