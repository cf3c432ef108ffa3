export function verdict() {
  return null;
}
