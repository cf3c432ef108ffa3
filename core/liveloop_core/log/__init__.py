"""What was served and how it went: records, rewards, when those are final, and each answer's fate."""
