from tests.support.sshd import recorder

__all__ = ["recorder"]
