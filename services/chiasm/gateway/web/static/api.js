// Calls to the gateway. Paths are relative, so that the page also works behind a path prefix.

async function call(path, key, options = {}) {
  if (/[^ -~]/.test(key)) throw new Error("An API key holds only plain ASCII characters.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Error(key ? "That API key was refused." : "This server needs an API key. Enter it above.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

export async function describeServer(key) {
  return (await call("playground/server", key)).json();
}

// Calls onDelta with each piece of the answer. Returns the finish reason, usage and Server-Timing.
export async function chat(body, key, signal, onDelta) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const options = { method: "POST", body: JSON.stringify(streamed), signal };
  const response = await call("v1/chat/completions", key, options);
  const result = { timing: readTiming(response.headers.get("server-timing") ?? "") };
  for await (const line of lines(response)) {
    // After a keep-alive, the timing cannot be a header.
    if (line.startsWith(": server-timing:")) result.timing = readTiming(line);
    if (!line.startsWith("data: {")) continue;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.error) throw new Error(event.error.message);
    const [choice] = event.choices;
    if (choice) onDelta(choice.delta);
    result.finishReason ??= choice?.finish_reason;
    result.usage ??= event.usage;
  }
  if (!result.finishReason) throw new Error("The answer was cut off.");
  return result;
}

function readTiming(text) {
  const timings = text.matchAll(/([\w-]+);\w+=([\d.]+)/g);
  return Object.fromEntries([...timings].map(([, name, n]) => [name, Number(n)]));
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const whole = (rest + read.value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}
