// A conversation as a request's body, and as code to copy.

const PARTS = {
  image: (url, detail) => ({ type: "image_url", image_url: { url, detail } }),
  video: (url, detail) => ({ type: "video_url", video_url: { url, detail } }),
  audio: (url) => ({ type: "audio_url", audio_url: { url } }),
  document: (url, detail, filename) => ({ type: "file", file: { file_data: url, filename, detail } }),
};

// Each turn is { text, files, answer }. The settings hold for all of them, also for earlier ones.
export function requestBody(turns, { detail, ...settings }, urlOf = (file) => file.url) {
  const asPart = (file) => PARTS[file.kind](urlOf(file), detail, file.name);
  const messages = turns.flatMap(({ text, files, answer }) => [
    { role: "user", content: [...files.map(asPart), { type: "text", text }] },
    ...(answer === undefined ? [] : [{ role: "assistant", content: answer }]),
  ]);
  return { ...settings, messages };
}

// The body's JSON, cut where each file's URL belongs: [text, file, text, file, ..., text].
function pieces(turns, settings) {
  const files = [];
  const marker = `file-${Math.random()}`;
  const body = requestBody(turns, settings, (file) => files.push(file) && marker);
  const texts = JSON.stringify(body, null, 2).split(`"${marker}"`);
  return texts.flatMap((text, index) => [text, ...files.slice(index, index + 1)]);
}

const prefix = (file) => file.url.slice(0, file.url.indexOf(",") + 1);
const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

export function asCurl(turns, settings, baseUrl) {
  const commands = pieces(turns, settings).map((piece) =>
    typeof piece === "string"
      ? `printf %s ${quoted(piece)}`
      : `printf '"%s' ${quoted(prefix(piece))}; base64 < ${quoted(piece.name)} | tr -d '\\n'; printf '"'`,
  );
  return `{
${commands.join("\n")}
} | curl ${quoted(`${baseUrl}/chat/completions`)} --data-binary @- \\
  -H 'Content-Type: application/json' -H "Authorization: Bearer $CHIASM_API_KEY"
`;
}

export function asPython(turns, settings, baseUrl) {
  const body = pieces(turns, settings).map((piece) =>
    typeof piece === "string" ? piece : `${JSON.stringify(prefix(piece))} + read(${JSON.stringify(piece.name)})`,
  );
  return `import base64, os, pathlib
from openai import OpenAI

def read(name):
    return base64.b64encode(pathlib.Path(name).read_bytes()).decode()

client = OpenAI(base_url=${JSON.stringify(baseUrl)}, api_key=os.environ.get("CHIASM_API_KEY", "none"))
request = ${body.join("")}
print(client.chat.completions.create(**request).choices[0].message.content)
`;
}
