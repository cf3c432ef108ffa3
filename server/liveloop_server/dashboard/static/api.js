// Calls to the server that served the page. Paths are relative, so a proxy may put it under a prefix.

const KEY = "liveloop-admin-key";
const READ_TIMEOUT_MS = 20_000;

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export function policyPath(name, rest) {
  return `admin/policies/${encodeURIComponent(name)}/${rest}`;
}

export function inferencePath(id, rest, query) {
  return `admin/inferences/${encodeURIComponent(id)}${rest}${query ? `?${new URLSearchParams(query)}` : ""}`;
}

export async function get(path, signal) {
  const timeout = AbortSignal.timeout(READ_TIMEOUT_MS);
  return (await call(path, { signal: signal ? AbortSignal.any([signal, timeout]) : timeout })).json();
}

export async function post(path, body, signal) {
  return (await call(path, { body, signal })).json();
}

export async function download(path, signal) {
  return (await call(path, { signal })).blob();
}

/** The objects of a stream of server-sent events. */
export async function* stream(path, body, signal) {
  const reader = (await call(path, { body, signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((own) => own.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Failure(event.error.message);
      yield event;
    }
  }
  throw new Failure("the answer was cut short");
}

async function call(path, { body, signal }) {
  const headers = body ? { "content-type": "application/json" } : {};
  if (key.get()) headers.authorization = `Bearer ${key.get()}`;
  const request = {
    method: body ? "POST" : "GET",
    body: JSON.stringify(body),
    headers,
    signal,
    cache: "no-store",
  };
  const response = await fetch(path, request).catch((error) => {
    throw error.name === "AbortError" ? error : new Failure("the server does not answer");
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Failure(reply?.error?.message ?? `the server answered with ${response.status}`, response.status);
}
