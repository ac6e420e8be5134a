"""Prints the pictures in docs/pipelines.md, from the schedules' own action lists."""

from shoal.pipeline.schedules import SCHEDULES, Action, Schedule, Work, timeline

RANKS, MICRO_BATCHES = 3, 6


def picture(schedule: Schedule) -> str:
    def width(action: Action) -> int:
        doubled = action.work is Work.BACKWARD and not schedule.defers
        return (4 if doubled else 2) * 2 // schedule.stages_per_rank

    homes = schedule.homes(RANKS)
    lists = [schedule.actions(rank, homes, MICRO_BATCHES) for rank in range(RANKS)]
    starts = timeline(lists, width)
    end = max(start + width(action) for action, start in starts.items())
    rows = []
    for actions in lists:
        row = ""
        for action in actions:
            letter = action.work if action.stage < RANKS else action.work.lower()
            row = row.ljust(int(starts[action]), "·")
            row += f"{letter}{action.micro_batch}".ljust(width(action), "=")
        rows.append(row.ljust(int(end), "·"))
    return "\n".join(rows)


def pictures() -> str:
    return "\n\n".join(f"{name}\n{picture(schedule)}" for name, schedule in SCHEDULES.items())


if __name__ == "__main__":
    print(pictures())
