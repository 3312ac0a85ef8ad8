"""Everyday analysis cells, written by a model for this suite. They run in order, in one session.

Run as a script, this is plain Python: it prints what each cell printed, as JSON.
"""

import contextlib
import io
import json
import re

_SOURCE = r"""
# imports
import numpy as np, pandas as pd, warnings
warnings.filterwarnings("ignore")
np.random.seed(42)
print(np.random.rand(2).round(3), pd.__version__, np.__version__)
# make a table
rng = np.random.default_rng(0)
df = pd.DataFrame({
    "day": pd.date_range("2024-01-01", periods=60), "shop": rng.choice(list("abc"), 60),
    "price": rng.normal(10, 2, 60).round(2), "units": rng.integers(1, 9, 60),
})
df["big"] = (df.price * df.units > 45).astype(int)
df.loc[[3, 7], "price"] = np.nan
print(df.head(3), df.shape)
# info and describe
df.info()
print(df.describe().T, df.isna().sum(), df.dtypes)
# display options
pd.set_option("display.max_columns", 50)
pd.options.display.float_format = "{:.2f}".format
np.set_printoptions(precision=2, suppress=True)
# options last
print(df.price.head(2), np.array([1 / 3, 1e-9]))
# fill and group
df["price"] = df["price"].fillna(df.groupby("shop")["price"].transform("median"))
print(df.groupby("shop").agg(mean=("price", "mean"), n=("units", "size")))
# query with a variable
limit = 11
print(len(df.query("price > @limit and shop == 'a'")), df.eval("price * units").sum().round())
# pivot and crosstab
print(df.pivot_table(index="shop", columns="big", values="units"), pd.crosstab(df.shop, df.big))
# time series
print(df.set_index("day").units.resample("W").sum().rolling(2).mean().tail(2))
print(df.day.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris").iloc[0])
# folders
import os
os.makedirs("data/raw", exist_ok=True)
path = os.path.join("data", "raw", "sales.csv")
df.to_csv(path, index=False)
print(os.path.exists(path), os.path.getsize(path), os.path.splitext(path), os.listdir("data"))
# walk
for root, _, files in os.walk("data"):
    print(root, sorted(files))
# working folder and environment
print(os.path.isdir(os.getcwd()), os.environ.get("DATA_DIR", "data"), os.cpu_count() > 0)
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# glob
import glob
print(pd.concat(map(pd.read_csv, sorted(glob.glob("data/**/*.csv", recursive=True)))).shape)
# pathlib
from pathlib import Path
out = Path("out"); out.mkdir(exist_ok=True)
(out / "notes.md").write_text("# Notes"); (out / "notes.md").touch()
print([p.name for p in out.rglob("*.md")], (out / "notes.md").stat().st_size)
# copy and move
import shutil
shutil.copy(path, "out/a.csv"); shutil.copy2(path, "out/b.csv"); shutil.move("out/b.csv", "b.csv")
shutil.copytree("out", "backup"); print(sorted(os.listdir("backup"))); shutil.rmtree("backup")
os.rename("b.csv", "c.csv"); os.remove("c.csv")
# temporary files
import tempfile
with tempfile.TemporaryDirectory() as tmp, tempfile.NamedTemporaryFile(suffix=".csv") as file:
    df.to_csv(f"{tmp}/x.csv"); df.to_csv(file.name)
    print(len(pd.read_csv(f"{tmp}/x.csv")), len(pd.read_csv(file.name)))
# parquet
df.to_parquet("sales.parquet"); df.to_feather("sales.feather")
print(pd.read_parquet("sales.parquet").equals(df), len(pd.read_feather("sales.feather")))
# arrow
import pyarrow.compute as pc, pyarrow.parquet as pq
print(pc.sum(pq.read_table("sales.parquet")["units"]))
# excel
with pd.ExcelWriter("sales.xlsx") as writer:
    df.to_excel(writer, sheet_name="all", index=False)
print(pd.read_excel("sales.xlsx", sheet_name=None)["all"].shape)
# json
import json
with open("summary.json", "w") as f:
    json.dump({"rows": len(df), "first": df.day[0]}, f, default=str, indent=2)
print(pd.json_normalize(json.load(open("summary.json"))))
# compressed
import gzip, zipfile
df.to_csv("s.csv.gz")
with zipfile.ZipFile("s.zip", "w") as z:
    z.write(path)
with zipfile.ZipFile("s.zip") as z:
    z.extractall("unzipped")
print(gzip.open("s.csv.gz", "rt").readline(), os.listdir("unzipped"))
# tar
import tarfile
with tarfile.open("s.tgz", "w:gz") as t:
    t.add("data")
with tarfile.open("s.tgz") as t:
    t.extractall("untarred")
print(os.listdir("untarred/data"))
# sniff a file
import csv, chardet
print(csv.Sniffer().sniff(open(path).readline()).delimiter, chardet.detect(b"plain")["encoding"])
# chunks
print(sum(len(chunk) for chunk in pd.read_csv(path, chunksize=25, parse_dates=["day"])))
# sqlite
import sqlite3
with sqlite3.connect("sales.db") as con:
    df.to_sql("sales", con, index=False, if_exists="replace")
    print(pd.read_sql("SELECT shop, sum(units) AS n FROM sales GROUP BY shop", con))
# an open connection
con.row_factory = sqlite3.Row
print(dict(con.execute("SELECT count(*) AS n FROM sales").fetchone())); con.close()
# numpy files
np.save("a.npy", np.arange(4)); np.savez("b.npz", x=np.eye(2))
print(np.load("a.npy", mmap_mode="r").sum(), np.load("b.npz")["x"].trace())
# yaml and toml
import tomllib, yaml
print(yaml.safe_load("depth: [1, 2]"), tomllib.loads("rate = 0.1"))
# xml
import xml.etree.ElementTree as ET
print([row.get("id") for row in ET.fromstring("<t><r id='1'/><r id='2'/></t>")])
# lists in text
import ast
print(pd.Series(["[1, 2]", "[3]"]).apply(ast.literal_eval).explode().tolist())
# dates
from datetime import datetime, timedelta
from dateutil import parser
print(parser.parse("3 March 2024") + timedelta(1), datetime.strptime("2024-01", "%Y-%m"))
# logging
import logging, sys
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s", stream=sys.stdout)
logging.getLogger(__name__).info("loaded %d rows", len(df))
# traceback
import traceback
try:
    df["nope"]
except KeyError:
    print(traceback.format_exc().splitlines()[-1], sys.exc_info()[0].__name__)
# versions
import importlib.metadata, platform
print(sys.version_info[:2], platform.python_version(), importlib.metadata.version("pandas"))
print(os.path.basename(pd.__file__))
# memory
import gc
scratch = df.copy(); del scratch; gc.collect()
print(df.memory_usage(deep=True).sum() > 0, sys.getsizeof([]) > 0)
# an optional package
try:
    import a_booster_that_is_not_installed as booster
except ImportError as error:
    print("falling back:", error)
# is it installed
import importlib.util
print([name for name in ("scipy", "no_such_thing") if importlib.util.find_spec(name)])
# import by name
import importlib
print(importlib.import_module("scipy").__name__)
# timing
import time, timeit
start = time.perf_counter()
print(timeit.timeit(lambda: df.units.sum(), number=2) > 0, time.perf_counter() > start)
# a thread pool
from concurrent.futures import ThreadPoolExecutor, as_completed
with ThreadPoolExecutor(2) as pool:
    jobs = [pool.submit(lambda s: (s, int(df[df.shop == s].units.sum())), s) for s in "abc"]
    print(sorted(job.result() for job in as_completed(jobs)))
# printing in a thread
with ThreadPoolExecutor(1) as pool:
    list(pool.map(lambda shop: print("done", shop), "ab"))
# multiprocessing's threads
from multiprocessing.pool import ThreadPool
with ThreadPool(2) as pool:
    print(pool.map(abs, [-1, -2]))
# joblib
from joblib import Parallel, delayed
print(Parallel(n_jobs=2, prefer="threads")(delayed(pow)(i, 2) for i in range(3)))
# a config object
from dataclasses import asdict, dataclass, field
@dataclass
class Config:
    depth: int = 3
    columns: list[str] = field(default_factory=lambda: ["price", "units"])
config = Config()
config.__dict__.update(depth=2)
print(config.__dict__, vars(config) == asdict(config), type(config).__name__)
# namespaces
import argparse, types
options = argparse.ArgumentParser(); options.add_argument("--folds", type=int, default=3)
print(options.parse_args([]), types.SimpleNamespace(a=1))
# statistical tests
from scipy import stats
a, b = (df[df.shop == s].price for s in "ab")
print(round(stats.ttest_ind(a, b).pvalue, 4), round(stats.spearmanr(df.price, df.units)[0], 4))
# curve fitting
from scipy.optimize import curve_fit
print(curve_fit(lambda x, m, c: m * x + c, df.units, df.price)[0].round(2))
# sparse
import scipy.sparse as sp
sp.save_npz("m.npz", sp.eye(3, format="csr")); print(sp.load_npz("m.npz").nnz)
# a pipeline
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
X, y = df[["shop", "price", "units"]], df.big
prepare = ColumnTransformer(
    [("c", OneHotEncoder(), ["shop"]), ("n", StandardScaler(), config.columns)]
)
model = make_pipeline(prepare, LogisticRegression())
print(cross_val_score(model, X, y, cv=3).round(2))
# a report
from sklearn.metrics import classification_report
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0, stratify=y)
print(classification_report(y_test, model.fit(X_train, y_train).predict(X_test)))
# a search
from sklearn.ensemble import RandomForestClassifier
forest = RandomForestClassifier(3, random_state=0, n_jobs=-1)
search = GridSearchCV(forest, {"max_depth": [1, 2]}, cv=2).fit(X[config.columns], y)
print(search.best_params_, sorted(search.best_estimator_.__dict__)[:2])
# inside a tree
from sklearn.tree import _tree
print((search.best_estimator_[0].tree_.feature != _tree.TREE_UNDEFINED).sum())
# a signature
import inspect
print(list(inspect.signature(train_test_split).parameters)[:3])
# a bundled data set
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
print(PCA(2).fit(load_iris().data).explained_variance_ratio_.round(2))
# pickle
import pickle
with open("model.pkl", "wb") as f:
    pickle.dump(model, f)
print(pickle.load(open("model.pkl", "rb")).score(X_test, y_test))
# pickle a class of one's own
print(pickle.loads(pickle.dumps(config)))
# save a transformer of one's own
import joblib
from sklearn.base import BaseEstimator, TransformerMixin
class Revenue(BaseEstimator, TransformerMixin):
    def fit(self, X, y=None): return self
    def transform(self, X): return (X.price * X.units).to_frame("revenue")
joblib.dump(make_pipeline(Revenue(), LogisticRegression()).fit(X, y), "own.joblib")
print(joblib.load("own.joblib").score(X, y))
# a graph
import networkx as nx
print(nx.shortest_path(nx.from_edgelist(["ab", "bc"]), "a", "c"))
# a saved plot
import matplotlib
matplotlib.use("Agg")
import matplotlib.pyplot as plt
plt.style.use("ggplot"); plt.rcParams["figure.figsize"] = (2, 2)
df.price.hist(); plt.title("Prices")
print(plt.gcf().get_size_inches())
# the plot goes on in the next cell
plt.savefig("out/prices.png", dpi=50); print(plt.gca().get_title()); plt.close()
# subplots
fig, axes = plt.subplots(1, 2)
df.plot.scatter("price", "units", ax=axes[0]); axes[1].imshow(df[config.columns].corr())
fig.savefig("out/both.pdf"); plt.show(); plt.close(fig)
print(len(fig.axes), plt.get_fignums())
# an image
from PIL import Image
picture = Image.open("out/prices.png").convert("L").resize((8, 8)); picture.save("out/small.jpg")
print(np.asarray(picture).shape)
# an interactive chart
import plotly.graph_objects as go
go.Figure(go.Bar(y=[1, 2])).write_html("out/bar.html", include_plotlyjs=False)
print(os.path.exists("out/bar.html"))
# a whole script
def main():
    submission = pd.DataFrame({"id": X_test.index, "big": model.predict(X_test)})
    submission.to_csv("./out/submission.csv", index=False)
    print(f"Saved {len(submission):,} rows", file=sys.stderr, flush=True)
if __name__ == "__main__":
    main()
# what is defined
print("df" in globals(), [name for name in ("X", "nope") if name in dir()])
# a formula in text
print(eval("df.price.max() > 0"))
"""
_PARTS = re.split(r"^# (.+)\n", _SOURCE, flags=re.MULTILINE)
CELLS = dict(zip(_PARTS[1::2], _PARTS[2::2], strict=True))

if __name__ == "__main__":
    printed, stream = {}, io.StringIO()
    for title, cell in CELLS.items():
        begin = stream.tell()
        with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
            exec(cell, globals())
        printed[title] = stream.getvalue()[begin:]
    print(json.dumps(printed))
