"""What a run has found so far, and its work after each step."""

from collections.abc import Callable
from typing import Any

import shoal


class Progress(dict):
    """Attached to the engine, so that every checkpoint has it up to date, SIGTERM's too.

    `recipe` has the options that must not change when the run is resumed.
    """

    def __init__(
        self, recipe: dict[str, Any], after_step: Callable[[shoal.StepResult], None], **found: Any
    ) -> None:
        super().__init__(recipe, **found)
        self.after_step, self._recipe = after_step, recipe

    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if changed := [name for name, value in self._recipe.items() if state[name] != value]:
            raise SystemExit(f"--out holds a run with another {', '.join(changed)}.")
        self.update(state)
