// The page's parts. Strings become text nodes, so nothing from a model or a file is ever markup.

export const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

const SERVER_STAGES = ["fetch", "preprocess", "encode", "remote-prefill", "prefill"];
const AT_END_PX = 40;

export const scrollToEnd = () => (ui.chat.scrollTop = ui.chat.scrollHeight);

// Keeps the end in view through a change, unless the reader has scrolled away from it.
export function following(change) {
  const wasAtEnd = ui.chat.scrollHeight - ui.chat.scrollTop - ui.chat.clientHeight < AT_END_PX;
  change();
  if (wasAtEnd) scrollToEnd();
}

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function preview({ name, url, kind }, ...extras) {
  const figure = element("figure", {}, element("figcaption", {}, name, ...extras));
  figure.classList.toggle("loading", !url);
  if (!url || kind === "document") return figure;
  const media = kind !== "image" ? element(kind, { src: url, controls: true }) : element("img", { src: url, alt: "" });
  media.onerror = () => media.remove(); // the server reads formats that a browser cannot show
  figure.prepend(media);
  return figure;
}

export function question({ text, files }) {
  const previews = files.map((file) => preview(file));
  return element("div", { className: "user" }, ...previews, element("p", { className: "text" }, text));
}

export class Reply {
  timing = {};
  usage;
  finishReason;
  #sentAt = performance.now();
  #firstTokenAt;
  #reasoning = element("p");
  #fold = element("details", { className: "reasoning", hidden: true }, element("summary", {}, "Reasoning"), this.#reasoning);
  #text = element("p", { className: "text" });
  node = element("div", { className: "assistant waiting" }, this.#fold, this.#text);

  add({ reasoning, content }) {
    if (!reasoning && !content) return;
    this.#firstTokenAt ??= performance.now();
    following(() => {
      this.#reasoning.append(reasoning ?? "");
      this.#fold.hidden &&= !reasoning;
      this.#text.append((this.text ? content : content?.trimStart()) ?? "");
    });
  }

  get hasBegun() {
    return this.#firstTokenAt !== undefined;
  }

  get text() {
    return this.#text.textContent;
  }

  // `problem` says why the answer broke off, if it did.
  finish(problem) {
    const stages = this.#stages();
    const total = stages.reduce((sum, [, ms]) => sum + ms, 0);
    const bar = element("div", { className: "bar" });
    bar.dataset.total = total;
    for (const [stage, ms] of stages) bar.appendChild(element("span", { className: stage })).style.flex = `${ms} 0 0`;
    const labels = stages.map(([stage, ms]) => element("span", { className: stage }, `${stage} ${duration(ms)}`));
    const summary = element("p", { className: "summary" }, this.#facts(total, problem).join(" · "));
    following(() => {
      this.node.classList.remove("waiting");
      this.node.append(bar, element("div", { className: "stages" }, ...labels), summary);
    });
    // Every bar has the scale of the slowest reply, so that a cache hit looks as short as it is.
    const bars = [...document.querySelectorAll(".bar")];
    const slowest = Math.max(...bars.map((other) => other.dataset.total));
    for (const other of bars) other.style.width = `${(100 * other.dataset.total) / slowest}%`;
  }

  // Names and milliseconds, which add up to the whole wait. What the server did not time is sending.
  #stages() {
    const now = performance.now();
    const firstTokenAt = this.#firstTokenAt ?? now;
    const timed = SERVER_STAGES.filter((stage) => stage in this.timing).map((stage) => [stage, this.timing[stage]]);
    const untimed = timed.reduce((rest, [, ms]) => rest - ms, firstTokenAt - this.#sentAt);
    return [["sending", Math.max(0, untimed)], ...timed, ["writing", now - firstTokenAt]];
  }

  #facts(total, problem) {
    const cached = this.timing["cached-units"];
    const units = cached + this.timing["encoded-units"];
    return [
      `${duration(total)} in all`,
      units && `${cached} of ${units} image unit${units > 1 ? "s" : ""} from the cache`,
      this.usage && `${this.usage.prompt_tokens} tokens in, ${this.usage.completion_tokens} out`,
      this.finishReason === "length" && "the token limit was reached",
      problem || (!this.finishReason && "stopped"),
    ].filter(Boolean);
  }
}

function duration(ms) {
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}
