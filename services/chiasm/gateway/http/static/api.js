// Calls to the gateway. Paths are relative, so that the page also works behind a path prefix.

const LOST = "The connection was lost before the answer ended.";
const ADVICE = {
  429: "The server is busy; send it again in a moment.",
  503: "A part of the server is down or starting; send it again in a moment.",
  context_length_exceeded: "Start a new chat, or choose low detail.",
  too_many_pages: "Attach a file with fewer pages.",
  too_many_frames: "Attach a shorter clip.",
};
// A sentence in which the server tells a program which field or part to send.
const ABOUT_FIELDS = /(?<=\.)\s[^.]*("pages"|mm_processor_kwargs|document part)[^.]*\./g;

async function call(path, key, options = {}) {
  if (/[^ -~]/.test(key)) throw new Error("An API key holds only plain ASCII characters.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(explaining("The server cannot be reached."));
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Error(key ? "That API key was refused." : "This server needs an API key. Enter it above.", { cause: 401 });
  }
  const error = (await response.json().catch(() => null))?.error;
  const advice = ADVICE[error?.code] ?? ADVICE[response.status] ?? "";
  const message = error?.message?.replace(ABOUT_FIELDS, "") ?? `The server answered with status ${response.status}.`;
  throw new Error(`${message} ${advice}`.trim(), { cause: error?.code });
}

// A browser's own words for a network fault tell a user nothing.
const explaining = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};

export async function listModels(key) {
  return (await (await call("v1/models", key)).json()).data;
}

export async function describeServer(key, model) {
  return (await call(`playground/server?${new URLSearchParams({ model })}`, key)).json();
}

// Gives `reply` its timing, each piece of the answer, and at last its usage and finish reason.
export async function chat(body, key, signal, reply) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const options = { method: "POST", body: JSON.stringify(streamed), signal };
  const response = await call("v1/chat/completions", key, options);
  reply.timing = readTiming(response.headers.get("server-timing") ?? "");
  for await (const line of lines(response)) {
    // After a keep-alive, the timing cannot be a header.
    if (line.startsWith(": server-timing:")) reply.timing = readTiming(line);
    if (!line.startsWith("data: {")) continue;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.error) throw new Error(event.error.message);
    const [choice] = event.choices;
    if (choice) reply.add(choice.delta);
    reply.finishReason ??= choice?.finish_reason;
    reply.usage ??= event.usage;
  }
  if (!reply.finishReason) throw new Error(LOST);
}

function readTiming(text) {
  const timings = text.matchAll(/([\w-]+);\w+=([\d.]+)/g);
  return Object.fromEntries([...timings].map(([, name, n]) => [name, Number(n)]));
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  const next = () => reader.read().catch(explaining(LOST));
  for (let read = await next(); !read.done; read = await next()) {
    const whole = (rest + read.value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}
