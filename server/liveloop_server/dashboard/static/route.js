// The address holds the view, as #POLICY/VIEW/ID?QUERY, so that it can be shared and Back works.

/** An address to link to. Without a view it is the policy's overview. Empty values are left out. */
export function address(policy, view = "", id = "", query = {}) {
  const path = [policy, view, String(id)].filter(Boolean).map(encodeURIComponent).join("/");
  const pairs = query instanceof URLSearchParams ? [...query] : Object.entries(query);
  const search = String(new URLSearchParams(pairs.filter(([, value]) => (value ?? "") !== "")));
  return search ? `#${path}?${search}` : `#${path}`;
}

export function currentRoute() {
  const [path, ...search] = location.hash.slice(1).split("?");
  const [policy, view = "", ...id] = path.replace(/\/$/, "").split("/").map(decoded);
  return { policy, view, id: id.join("/"), query: new URLSearchParams(search.join("?")) };
}

/** Follows an address as a link would. With `replace`, Back skips the address that is left. */
export function go(hash, { replace = false } = {}) {
  if (replace) location.replace(hash);
  else location.hash = hash;
}

/** A damaged escape stays as it was typed, and so names nothing. */
function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}
