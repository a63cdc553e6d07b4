//! A service that checks passes itself, with no daemon. A request's body is the action, and its
//! `Action-Pass` header is the pass in base64url form. Records are on disk before it acts.
//!
//! ```sh
//! pass-agent keygen --out issuer.key
//! cargo run -p pass-common --example receiving_service issuer.key.pub.pem records.jsonl &
//! echo '{"action": "refund", "value": 20}' > refund.json
//! pass=$(pass-agent issue --unbound --key issuer.key --action refund.json --base64)
//! curl --header "Action-Pass: $pass" --data-binary @refund.json 127.0.0.1:8080
//! ```

use std::{
    error::Error,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    time::Duration,
};

use ed25519_dalek::{VerifyingKey, pkcs8::DecodePublicKey as _};
use jiff::Timestamp;
use pass_common::{
    gate::Gate,
    pass::{self, Binding},
    record::Record,
    tool::ToolAction,
    verifier::{DEFAULT_MAX_LIFETIME, Issuer, Verifier},
};
use serde_json::value::RawValue;

type Fallible<T> = Result<T, Box<dyn Error>>;

struct Service {
    gate: Gate,
    /// A line for each record: its time, its kind and itself.
    store: File,
}

impl Service {
    /// Replays the stored records, so that a spent pass stays spent.
    fn open(issuer: VerifyingKey, path: &Path) -> Fallible<Self> {
        let issuers = vec![Issuer { unbound: true, ..Issuer::new(issuer) }];
        let verifier = Verifier { issuers, max_lifetime: DEFAULT_MAX_LIFETIME };
        let mut gate = Gate::new(verifier, Binding::default(), None, Timestamp::now());
        let store = File::options().create(true).read(true).append(true).open(path)?;
        File::open(std::path::absolute(path)?.with_file_name(""))?.sync_all()?;
        for line in BufReader::new(&store).lines() {
            let (time, kind, record): (Timestamp, String, Box<RawValue>) =
                serde_json::from_str(&line?)?;
            gate.replay(time, &Record::parse(&kind, record.get()).ok_or("unknown record")??);
        }
        Ok(Self { gate, store })
    }

    /// Fails only if the records cannot be stored, and then the service must stop.
    fn serve(&mut self, mut client: TcpStream, act: impl FnOnce(&ToolAction)) -> Fallible<()> {
        let request = read_request(&client);
        let now = Timestamp::now();
        let (status, text) = match request {
            Err(error) => ("400 Bad Request", error.to_string()),
            Ok((pass, action)) => match self.gate.commit(pass.as_bytes(), &action, now) {
                Err(refusal) => ("403 Forbidden", refusal.to_string()),
                Ok(records) => {
                    self.keep(now, &records)?;
                    act(&action);
                    ("200 OK", "done".into())
                }
            },
        };
        self.gate.prune(now);
        // A client that has gone changes nothing.
        let _ = writeln!(client, "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{text}");
        Ok(())
    }

    fn keep(&mut self, now: Timestamp, records: &[Record]) -> io::Result<()> {
        let mut lines = Vec::new();
        for record in records {
            serde_json::to_writer(&mut lines, &(now, record.kind(), record))?;
            lines.push(b'\n');
        }
        self.store.write_all(&lines)?;
        self.store.sync_data()
    }
}

/// Just enough HTTP to get the pass and the action.
fn read_request(client: &TcpStream) -> Fallible<(String, ToolAction)> {
    client.set_read_timeout(Some(Duration::from_secs(5)))?;
    let mut reader = BufReader::new(client.take(3 * pass::MAX_SIZE as u64));
    let (mut pass, mut length, mut body) = (String::new(), 0, String::new());
    for line in reader.by_ref().lines().skip(1) {
        let line = line?;
        let Some((name, value)) = line.split_once(':') else { break };
        match &*name.to_ascii_lowercase() {
            "action-pass" => pass = value.trim().into(),
            "content-length" => length = value.trim().parse()?,
            _ => {}
        }
    }
    reader.take(length).read_to_string(&mut body)?;
    Ok((pass, ToolAction::parse(&body)?))
}

fn main() -> Fallible<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [key, records] = &args[..] else {
        return Err("usage: receiving_service ISSUER.pub.pem RECORDS.jsonl".into());
    };
    let key = VerifyingKey::from_public_key_pem(&fs::read_to_string(key)?)
        .map_err(|error| format!("{key}: {error}"))?;
    let mut service = Service::open(key, records.as_ref())?;
    for client in TcpListener::bind("127.0.0.1:8080")?.incoming() {
        service.serve(client?, |action| println!("doing {}", action.as_str()))?;
    }
    Ok(())
}

#[test]
fn a_pass_is_stored_before_the_act_and_stays_spent_after_a_restart() -> Fallible<()> {
    use pass_common::{
        action::Action,
        pass::{Pass, Terms, Validity},
    };

    let (key, now) = (ed25519_dalek::SigningKey::from_bytes(&[1; 32]), Timestamp::now());
    let refund = r#"{"action":"refund","value":20}"#;
    let grant = Action::Tool(ToolAction::parse(refund)?);
    let terms = Terms { grant, uses: Some(1), bytes: None, aggregate_key: None };
    let validity =
        Validity { issued_at: now, not_before: now, expires_at: now + Duration::from_mins(5) };
    let pass = Pass::new("ps_1".into(), &key.verifying_key(), Binding::default(), &terms, validity);
    let pass = pass.sign(&key)?.base64url();

    let path = std::env::temp_dir().join(format!("records-{}.jsonl", now.as_nanosecond()));
    let (listener, mut done) = (TcpListener::bind("127.0.0.1:0")?, Vec::new());
    for (pass, action, expected) in [
        ("", refund, "MALFORMED_PASS"),
        (&pass, "[]", "400 Bad Request"),
        (&pass, r#"{"action":"refund","value":2000}"#, "ACTION_MISMATCH"),
        (&pass, refund, "200 OK"),
        (&pass, refund, "NONCE_REPLAYED"),
    ] {
        let mut client = TcpStream::connect(listener.local_addr()?)?;
        let headers = format!("Action-Pass: {pass}\r\nContent-Length: {}", action.len());
        write!(client, "POST / HTTP/1.1\r\n{headers}\r\n\r\n{action}")?;
        // Each request meets a service that has just started.
        Service::open(key.verifying_key(), &path)?.serve(listener.accept()?.0, |action| {
            assert!(fs::read_to_string(&path).unwrap().contains(r#""receipt""#));
            done.push(action.as_str().to_owned());
        })?;
        let response = io::read_to_string(client)?;
        assert!(response.contains(expected), "{response}");
    }
    assert_eq!(done, [refund]);
    Ok(fs::remove_file(path)?)
}
