// Creates a model, streams events to it, classifies a text, reads a slice of its weights, and deletes it.
// Usage: node client.js [HOST:PORT]. The token, if any, is read from LEXOME_TOKEN.
import { randomUUID } from "node:crypto";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

// Events are batched because a stream transfers only a few thousand messages per second.
const EVENTS_PER_BATCH = 2000;

const protoPath = fileURLToPath(new URL("../../protos/lexome_protos/v1/lexome.proto", import.meta.url));
const packageDefinition = protoLoader.loadSync(protoPath, { longs: Number, defaults: true });
const { Lexome } = grpc.loadPackageDefinition(packageDefinition).lexome.v1;

const client = new Lexome(process.argv[2] ?? "127.0.0.1:50051", grpc.credentials.createInsecure(), {
  "grpc.enable_http_proxy": 0, // otherwise http_proxy also applies to 127.0.0.1
});
const metadata = new grpc.Metadata();
if (process.env.LEXOME_TOKEN) {
  metadata.set("authorization", `Bearer ${process.env.LEXOME_TOKEN}`);
}

function callUnary(method, request) {
  return promisify(client[method]).call(client, request, metadata);
}

function* generateLearnRequests(model, events) {
  let batch = [];
  for (const event of events) {
    batch.push(event);
    if (batch.length === EVENTS_PER_BATCH) {
      yield { model, batch: { events: batch } };
      batch = [];
    }
  }
  yield { model, batch: { events: batch } };
}

/** Learns the iterable `events`, and returns the last receipt. The events that it counts are durable. */
async function learnEvents(model, events) {
  let lastReceipt;
  // The pipeline reads receipts while it sends, and applies the server's backpressure to the source.
  await pipeline(Readable.from(generateLearnRequests(model, events)), client.Learn(metadata), async (receipts) => {
    for await (const receipt of receipts) {
      lastReceipt = receipt;
    }
  });
  return lastReceipt;
}

/** Returns a slice of W as `{ outcome: { cue: weight } }`. */
async function readWeights(model, outcomes, cues) {
  const request = { model, matrix: "W", rows: { labels: outcomes }, columns: { labels: cues } };
  const chunks = await client.ReadMatrix(request, metadata).toArray();
  const buffer = Buffer.concat(chunks.map((chunk) => chunk.cells));
  const isFloat32 = chunks[0].dtype === "float32";
  const readElement = (index) => (isFloat32 ? buffer.readFloatLE(4 * index) : buffer.readDoubleLE(8 * index));
  const readRow = (rowIndex) =>
    Object.fromEntries(cues.map((cue, columnIndex) => [cue, readElement(rowIndex * cues.length + columnIndex)]));
  return Object.fromEntries(outcomes.map((outcome, rowIndex) => [outcome, readRow(rowIndex)]));
}

function* generateEvents(epochCount) {
  for (let epoch = 0; epoch < epochCount; epoch++) {
    yield { text: "the dog barks", outcomes: ["DOG", "BARK"] };
    yield { text: "a cat sleeps", outcomes: ["CAT", "SLEEP"] };
    yield { text: "the cat purrs", outcomes: ["CAT", "PURR"] };
    yield { text: "a dog sleeps", outcomes: ["DOG", "SLEEP"] };
  }
}

const model = `node-${randomUUID()}`;
try {
  await callUnary("CreateModel", { model, settings: { eta: 0.01 } });
  try {
    const receipt = await learnEvents(model, generateEvents(2500));
    console.log(`learned ${receipt.learned} events`);
    const { outcomes, scores } = await callUnary("Classify", { model, text: "the dog sleeps", rule: { top: 2 } });
    outcomes.forEach((outcome, rank) => console.log(outcome, scores[rank].toFixed(3)));
    console.table(await readWeights(model, ["DOG", "CAT"], ["dog", "cat"]));
  } finally {
    await callUnary("DeleteModel", { model });
  }
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
