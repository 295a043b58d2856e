"""Replicas on Ray Serve. It needs the extra `ray`."""

from llamaprefix.serve.ray.application import build_app

__all__ = ["build_app"]
