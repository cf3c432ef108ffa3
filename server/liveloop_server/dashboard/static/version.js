export class Version {
  view() {
    return null;
  }
}
