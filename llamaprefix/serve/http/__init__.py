"""The routes, and what every HTTP request passes through."""
