"""Text generation: what callers ask for, and what they get back."""
