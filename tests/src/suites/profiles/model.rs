//! A mock model server. It asks for one shell command, and ends the turn when it has the result.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

pub struct Model {
    pub address: SocketAddr,
    requests: Arc<Mutex<String>>,
}

/// A tool's name, and its input.
pub type Call = (&'static str, Value);

impl Model {
    /// Makes the calls in turn, in Anthropic's Messages API or OpenAI's Responses API.
    pub fn calling(calls: Vec<Call>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let model = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let requests = model.requests.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (calls, requests) = (calls.clone(), requests.clone());
                thread::spawn(move || answer(&stream, &calls, &requests));
            }
        });
        model
    }

    /// The bodies of all requests so far.
    pub fn heard(&self) -> String {
        self.requests.lock().unwrap().clone()
    }
}

fn answer(mut stream: &TcpStream, calls: &[Call], requests: &Mutex<String>) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let length = |line: &String| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok();
    let mut body = String::new();
    reader.take(head.iter().find_map(length).unwrap_or(0)).read_to_string(&mut body).ok()?;
    requests.lock().unwrap().push_str(&body);

    let step = (0..).find(|step| !body.contains(&call_id(*step)))?;
    let call = calls.get(step).map(|(name, input)| (call_id(step), *name, input));
    let events = match head.first()?.split([' ', '?']).nth(1)? {
        "/v1/messages" => messages(call),
        "/v1/responses" => responses(call),
        _ => return stream.write_all(b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n").ok(),
    };
    let mut reply = String::from(
        "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n",
    );
    for event in events {
        reply += &format!("event: {}\ndata: {event}\n\n", event["type"].as_str()?);
    }
    stream.write_all(reply.as_bytes()).ok()
}

fn call_id(step: usize) -> String {
    format!("mock_call_{step}")
}

fn messages(call: Option<(String, &str, &Value)>) -> Vec<Value> {
    let (block, delta, stop) = match call {
        Some((id, name, input)) => (
            json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": input.to_string()}),
            "tool_use",
        ),
        None => (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": "Done."}),
            "end_turn",
        ),
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let id = format!("for_{}", block["id"].as_str().unwrap_or("text"));
    let message = json!({"id": id, "type": "message", "role": "assistant", "model": "mock", "content": [], "usage": usage});
    vec![
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]
}

fn responses(call: Option<(String, &str, &Value)>) -> Vec<Value> {
    let item = match call {
        Some((id, name, input)) => {
            json!({"type": "function_call", "call_id": id, "name": name, "arguments": input.to_string()})
        }
        None => {
            json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]})
        }
    };
    vec![
        json!({"type": "response.created", "response": {"id": "mock"}}),
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"id": "mock"}}),
    ]
}
