"""The news that ranks bring when they meet in an engine's call, and what all then do about it."""

from dataclasses import dataclass

from shoal.comm.roll import Roll, agreed
from shoal.data.position import Positions, disagreement
from shoal.errors import ShoalError
from shoal.persistence.keeper import Keeper
from shoal.zero.sharding import Sharding

_MASTERS_EDITED, _SAVE_FAILED, _HAS_LOSS, _TOLD_TO_STOP, _NEW_PASS = (1 << bit for bit in range(5))


@dataclass(frozen=True)
class Meetings:
    roll: Roll
    sharding: Sharding
    keeper: Keeper
    positions: Positions

    def meet(self, call: str) -> int:
        news = self.roll.meet(
            call,
            _MASTERS_EDITED * self.sharding.optimizers.edited
            | _SAVE_FAILED * self.keeper.failed_unseen
            | _HAS_LOSS * (self.sharding.custody.accumulation.calls > 0)
            | _TOLD_TO_STOP * self.keeper.told_to_stop
            | _NEW_PASS * self.positions.unchecked,
        )
        if news & _MASTERS_EDITED:
            self.sharding.publish()
        if news & _SAVE_FAILED:
            self.keeper.finish_saving()
        return news

    def before_step(self, by_hand: bool) -> bool:
        """Whether some rank has been told to stop."""
        news = self.meet("step")
        if by_hand and not news & _HAS_LOSS:
            raise agreed(ShoalError("engine.step() needs an engine.backward(loss) before it."))
        places = self.roll.share_json(self.positions.in_use()) if news & _NEW_PASS else None
        if places and (error := disagreement(places)):
            raise agreed(error)
        return bool(news & _TOLD_TO_STOP)
