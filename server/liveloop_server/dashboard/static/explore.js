export class Explore {
  view() {
    return null;
  }
}
