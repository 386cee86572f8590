// The HTTP client. URLs are relative, so each carries the token in the page's path.

export class ApiError extends Error {
  constructor({ message, hint }, status = 0) {
    super(message);
    Object.assign(this, { hint, status });
  }
}

/** Send `body`, a Blob or a JSON value, and return the response. Throw `ApiError` on failure. */
export async function sendRequest(method, path, body, signal) {
  const isJson = body !== undefined && !(body instanceof Blob);
  let response;
  try {
    response = await fetch(`api/${path}`, {
      method,
      signal,
      headers: isJson ? { "Content-Type": "application/json" } : {},
      body: isJson ? JSON.stringify(body) : body,
      // Under no-referrer, the Fetch standard sends "Origin: null". This policy omits the path.
      referrerPolicy: "strict-origin",
    });
  } catch (error) {
    if (signal?.aborted) throw error;
  }
  if (response?.ok) return response;
  if (!response || response.status === 403) {
    throw new ApiError({ message: "the library has stopped", hint: "run `lmic-edge ui` again" });
  }
  throw new ApiError((await response.json()).error, response.status);
}

export const requestJson = async (...parameters) => (await sendRequest(...parameters)).json();

export function buildSpanPath(row, resource, startSeconds, endSeconds) {
  return `recordings/${row.id}/${resource}?start=${startSeconds}&end=${endSeconds}`;
}
