from tests.support.board import board, state_key_path

__all__ = ["board", "state_key_path"]
