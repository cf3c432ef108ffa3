// Asks a liveloop server with the openai package, then rewards the answer.
// With a server running: npm install && npm start
import OpenAI from "openai";

interface Receipt {
  status: "accepted" | "spooled" | "expired" | "invalid_id";
  reason: string | null;
  detail: string | null;
}

const client = new OpenAI({
  baseURL: `${process.env.LIVELOOP_URL ?? "http://127.0.0.1:8000"}/v1`,
  apiKey: process.env.LIVELOOP_API_KEY ?? "unused",
});

const [model] = (await client.models.list()).data;
const answer = await client.chat.completions.create({
  model: model.id,
  messages: [{ role: "user", content: "Name my bakery." }],
  max_completion_tokens: 20,
});
const [choice] = answer.choices;
const { policy_version } = answer as typeof answer & { policy_version: number };
console.log(`${answer.id} from version ${policy_version}: ${JSON.stringify(choice.message.content)}`);

// An application keeps the id, and sends this once its user reacts. Here, an answer that ends in time is good.
const value = choice.finish_reason === "stop" ? 1 : 0;
// Rewards are safe to repeat, so the package's own retries do no harm. A list gets a receipt for each item.
const [receipt] = await client.post<Receipt[]>("/rewards", { body: [{ id: answer.id, value }] });
console.log(`reward ${value}: ${receipt.status}`);
