// Calls to the server, and the key that they carry.

const KEY_ITEM = `loramux key for ${location.pathname}`;
const TIMEOUT_S = 8;

/** `status` is the HTTP status, or 0 when nothing answered. */
export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

let key = withStorage((storage) => storage.getItem(KEY_ITEM)) ?? "";

export const hasKey = () => key !== "";

/** Use `newKey` from now on; "" forgets the key. */
export function setKey(newKey) {
  key = newKey;
  withStorage((storage) => (key ? storage.setItem(KEY_ITEM, key) : storage.removeItem(KEY_ITEM)));
}

export const getJson = (path) => exchangeJson(path, {});

export const postJson = (path, body) => exchangeJson(path, { method: "POST", body: JSON.stringify(body) });

async function exchangeJson(path, options) {
  try {
    const response = await send(path, { ...options, signal: AbortSignal.timeout(1000 * TIMEOUT_S) });
    return await (await check(response)).json();
  } catch (error) {
    throw explain(error);
  }
}

/** Yield each event of a completion. A stream that breaks off throws, so none passes for whole. */
export async function* streamEvents(path, body, signal) {
  try {
    const response = await openStream(path, { method: "POST", body: JSON.stringify(body), signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error) throw new ApiError(event.error.message, response.status);
        yield event;
      }
    }
    throw new ApiError("The connection closed before the answer ended");
  } catch (error) {
    throw explain(error);
  }
}

/**
 * Over HTTP/1.1 a browser opens six connections to a host, for all its tabs together. Requests
 * without cookies have six of their own, so streams go that way and never hold up a poll. If a
 * proxy in front of the server wants its cookie, the stream is asked for again with it.
 */
async function openStream(path, options) {
  try {
    return await check(await send(path, { ...options, credentials: "omit", redirect: "error" }));
  } catch (error) {
    const mayWantCookie = !(error instanceof ApiError) || [401, 403].includes(error.status);
    if (options.signal.aborted || !mayWantCookie) throw error;
    return check(await send(path, options));
  }
}

function send(path, options) {
  const headers = {};
  if (key) headers.authorization = `Bearer ${key}`;
  if (options.body) headers["content-type"] = "application/json";
  return fetch(path, { ...options, headers, cache: "no-store" });
}

async function check(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error need not be JSON
  const message = body?.error?.message ?? `The answer was HTTP ${response.status}`;
  throw new ApiError(message, response.status);
}

function explain(error) {
  if (error instanceof ApiError) return error;
  if (error.name === "TimeoutError") return new ApiError(`No answer came in ${TIMEOUT_S} s`);
  if (error.name === "SyntaxError") return new ApiError("The answer was not JSON");
  return new ApiError("The connection failed");
}

/** A browser may deny storage. The key then lasts until the page is reloaded. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
