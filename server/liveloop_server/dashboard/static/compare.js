export class Compare {
  view() {
    return null;
  }
}
