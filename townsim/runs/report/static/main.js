// Opens the page. `data-ready` on the body tells a script that every chart is drawn.

async function reportOf(data) {
  if (data.kind === "experiment") return experimentPage(data);
  if (data.kind === "automl") return automlPage(data);
  return reportPage(data, await unpack("network").json());
}

async function openPage() {
  const page = document.getElementById("page");
  try {
    const isReport = document.getElementById("part-main");
    if (isReport) fill(page, await reportOf(await unpack("main").json()));
    else await livePage(page);
    await Promise.all(drawing);
    document.body.dataset.ready = "true";
  } catch (error) {
    page.prepend(
      el(
        "p.bad",
        `This report could not be drawn (${error}). It needs a browser from 2023 or later.`,
      ),
    );
    throw error;
  }
}

openPage();
