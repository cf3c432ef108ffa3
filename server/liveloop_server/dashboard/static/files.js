// Pictures and videos as JSON carries them.

export function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** The server's refusal, with the form's name for the image in place of the API's. */
export function inFormsWords(message) {
  return message.replaceAll("input_reference", "“Image to start from”, under Options");
}

/** The caller revokes it. */
export function objectUrl(base64, type) {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  return URL.createObjectURL(new Blob([bytes], { type }));
}
