// Unpacks plotly.js, and draws each run.

async function main() {
  const gzipped = Uint8Array.from(atob(document.getElementById("plotly").textContent), (byte) => byte.charCodeAt(0));
  const script = document.createElement("script");
  script.text = await new Response(new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  document.head.append(script);

  for (const section of document.querySelectorAll(".timeline")) {
    const timeline = new Timeline(section);
    for (const use of [useMouse, useTouch, useKeysAndButtons]) use(timeline);
    addEventListener("resize", () => timeline.draw());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => timeline.draw());
  }
}

main();
