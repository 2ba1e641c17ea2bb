"""Records the ops of a call, and replays them without Python. csrc/replay holds the tape itself."""

from .captured import capture
from .recorder import NotRecordable, Substitutes, record
from .tape import Tape

__all__ = ["NotRecordable", "Substitutes", "Tape", "capture", "record"]
