"""A DataFrame, a polygon and a live database go in. A DataFrame and a chart come out."""

import sqlite3

import numpy as np
import pandas as pd
from common import chosen_model
from matplotlib.figure import Figure
from shapely import Polygon

from townsim import Agent, Runtime, ScriptedModel

SCRIPT = [
    "```python\nsales?\nprint(db.execute('SELECT * FROM prices').fetchall())\n```",
    """```python
import shapely
prices = dict(db.execute("SELECT good, price FROM prices"))
inside = sales[shapely.contains_xy(district, sales.x, sales.y)]
revenue = (inside.units * inside.good.map(prices)).groupby(inside.good).sum()
table = revenue.rename("revenue").reset_index()
finish(table)
```""",
    """```python
from matplotlib.figure import Figure
chart = Figure()
chart.subplots().bar(table.good, table.revenue)
finish(chart)
```""",
]
PRICES = [("bread", 2.5), ("fish", 6.0), ("tea", 1.5)]


def make_sales(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    goods = rng.choice([good for good, _ in PRICES], rows)
    x, y = rng.random((2, rows))
    return pd.DataFrame({"good": goods, "units": rng.integers(1, 5, rows), "x": x, "y": y})


def analyse(model, rows: int) -> tuple[Agent, list]:
    db = sqlite3.connect(":memory:")
    db.execute("CREATE TABLE prices (good TEXT, price REAL)")
    db.executemany("INSERT INTO prices VALUES (?, ?)", PRICES)
    with Runtime("process", packages=["matplotlib"]) as rt:
        rt.inject("sales", make_sales(rows), "One row for each sale, and where it was made")
        rt.inject("district", Polygon([(0, 0), (1, 0), (0.5, 0.8)]), "The old town's outline")
        rt.bridge("db", db, "SQLite, with the table prices(good, price)")
        agent = Agent("analyst", model=model, runtime=rt)
        table = agent.run("Total the revenue by good inside the district.", returns=pd.DataFrame)
        chart = agent.run("Now draw that as a bar chart.", returns=Figure)
    db.close()
    return agent, [table, chart]


def main() -> None:
    with chosen_model(__doc__, "scripted") as model:
        agent, (table, chart) = analyse(model or ScriptedModel(SCRIPT), rows=1_000_000)
        print(table.value if table.ok else f"No table: {table.text!r}")
        if chart.ok:
            chart.value.savefig("revenue.png")
        print("The chart is in revenue.png." if chart.ok else f"No chart: {chart.text!r}")
        print(f"A million rows were analysed with {agent.usage.prompt_tokens:,} prompt tokens.")


if __name__ == "__main__":
    main()
