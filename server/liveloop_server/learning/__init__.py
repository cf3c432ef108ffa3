"""`liveloop learn` and `delete --retrain`: checking what is asked, and queuing it. Every function blocks."""
