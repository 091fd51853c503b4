// The page's parts. Strings become text nodes, so nothing from a model or a file is ever markup.

const STAGES = { fetch: "fetch", preprocess: "preprocess", encode: "encode", prefill: "first token" };

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function preview({ name, url, isVideo }, ...extras) {
  const media = isVideo ? element("video", { src: url, controls: true }) : element("img", { src: url, alt: "" });
  media.onerror = () => media.remove(); // the server reads formats that a browser cannot show
  return element("figure", {}, media, element("figcaption", {}, name, ...extras));
}

export function question(text, attachments) {
  const previews = attachments.map((attachment) => preview(attachment));
  return element("div", { className: "user" }, ...previews, element("p", { className: "text" }, text));
}

export class Reply {
  #thought = element("p");
  #fold = element("details", { className: "thought", hidden: true }, element("summary", {}, "Reasoning"), this.#thought);
  #text = element("p", { className: "text" });
  node = element("div", { className: "assistant waiting" }, this.#fold, this.#text);

  add({ reasoning, content }) {
    this.#thought.append(reasoning ?? "");
    this.#fold.hidden &&= !reasoning;
    this.#text.append((this.text ? content : content?.trimStart()) ?? "");
  }

  get text() {
    return this.#text.textContent;
  }

  // Every bar has the scale of the slowest reply, so that a cache hit looks as short as it is.
  finish({ timing = {}, usage, finishReason }) {
    this.node.classList.remove("waiting");
    const stages = Object.keys(STAGES).filter((stage) => stage in timing);
    const bar = element("div", { className: "bar" });
    for (const stage of stages) {
      bar.appendChild(element("span", { className: stage })).style.flex = `${timing[stage]} 0 0`;
    }
    bar.dataset.total = stages.reduce((sum, stage) => sum + timing[stage], 0);
    const labels = stages.map((s) => element("span", { className: s }, `${STAGES[s]} ${duration(timing[s])}`));

    const cached = timing["cached-units"];
    const units = cached + timing["encoded-units"];
    const facts = [
      units && `${cached} of ${units} image unit${units > 1 ? "s" : ""} from the cache`,
      usage && `${usage.prompt_tokens} tokens in, ${usage.completion_tokens} out`,
      { length: "the token limit was reached", stopped: "stopped" }[finishReason],
    ];
    const summary = element("p", { className: "summary" }, facts.filter(Boolean).join(" · "));
    this.node.append(bar, element("div", { className: "stages" }, ...labels), summary);

    const bars = [...document.querySelectorAll(".bar")];
    const slowest = Math.max(...bars.map((other) => other.dataset.total));
    for (const other of bars) other.style.width = `${(100 * other.dataset.total) / slowest}%`;
  }
}

function duration(ms) {
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}
