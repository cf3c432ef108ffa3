"""Serving: transports over one service, capture and the hot swap."""
