from tests.support.board import board

__all__ = ["board"]
