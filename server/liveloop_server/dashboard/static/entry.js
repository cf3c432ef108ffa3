export class Entry {
  view() {
    return null;
  }
}
