"""A table of evidence as lines for the terminal."""

from collections.abc import Iterator

from stackbisect.observation import Table


def aligned(table: Table, most_rows: int = 12) -> Iterator[str]:
    yield f"  {table.title}:"
    if len(table.columns) == 1:
        yield from (f"    {line}" for line, *_ in table.rows)
        return
    rows = [*([table.columns] if any(table.columns) else []), *table.rows[:most_rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
    for row in rows:
        yield f"    {'  '.join(map(str.ljust, row, widths))}".rstrip()
    if len(table.rows) > most_rows:
        yield f"    and {len(table.rows) - most_rows} more, in the report"
