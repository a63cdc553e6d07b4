//! What a fleet adds to an admission, and how soon a revocation is in every kernel.

mod crowd;
mod etcd;

use anyhow::{Result, ensure};
use ed25519_dalek::SigningKey;
use jiff::Timestamp;
use pass_common::{
    action::Action,
    pass::{self, Binding, Pass, Terms, Validity},
    record::TrustedKey,
    statement::PublicKey,
    verifier::{DEFAULT_MAX_LIFETIME, Issuer},
};
use serde_json::{Value, json};

pub use self::crowd::crowd;
use self::etcd::{ENDPOINTS, Etcd};
use super::{
    Bench,
    api::Api,
    client::{self, Work},
    server::{GRANTED, PLAIN_PORT},
};
use crate::{
    host,
    node::Node,
    rounds::{interleave, time},
    table::{Bound::AtMost, Table},
    worker::Job,
};

pub fn admission(bench: &Bench) -> Result<()> {
    const ROWS: [&str; 3] = ["a lone node", "in a fleet", "in a fleet, unbound"];
    let _etcd = Etcd::start(bench, "admission")?;
    let nodes = [bench.another_node("alone", "")?, member(bench, "admitting")?];
    let _sessions =
        [bench.confined_by(&nodes[0], "fleet", "")?, bench.confined_by(&nodes[1], "fleet", "")?];
    let mut apis = [Api::connect(&nodes[0], "fleet")?, Api::connect(&nodes[1], "fleet")?];
    let (key, mut port) = (SigningKey::from_bytes(&[7; 32]), PLAIN_PORT);
    let (public, trust) = (key.verifying_key(), Issuer::new(key.verifying_key()).trust);
    let issuer = TrustedKey {
        key: PublicKey(public.to_bytes()),
        key_id: pass::key_id(&public),
        id: None,
        not_before: None,
        not_after: None,
        unbound: true,
        trust: pass_common::verifier::Trust { approvals: true, ..trust },
    };
    apis[1].post("/v1/fleet/issuers", &serde_json::to_string(&issuer)?)?;
    let unbound = |port: u16| {
        let grant = Action::Net(format!("{}:{port}", GRANTED.address).parse()?);
        let (terms, now) =
            (Terms { grant, uses: Some(1), bytes: None, aggregate_key: None }, Timestamp::now());
        let validity =
            Validity { issued_at: now, not_before: now, expires_at: now + DEFAULT_MAX_LIFETIME };
        let pass = Pass::new(format!("pass-{port}"), &public, Binding::default(), &terms, validity);
        anyhow::Ok(pass.sign(&key)?.as_str().to_owned())
    };
    let samples = interleave(ROWS.len(), |row| {
        let api = &mut apis[row.min(1)];
        let mut once = || {
            port += 1;
            let pass = if row == 2 { unbound(port)? } else { api.issue(port)? };
            Ok(time(|| api.authorize("/v1/passes/present?session=fleet", &pass))?.0)
        };
        (0..if row == 2 { 2 } else { 20 }).map(|_| once()).collect()
    })?;
    let table = Table::print(
        "fleet-admission: pass presented to grant live, durable",
        None,
        ROWS.into_iter().zip(samples),
    );
    table.ratio_target(ROWS[1], ROWS[0], AtMost(1.1));
    Ok(())
}

/// Until the last node has confirmed, which it does after its kernel has it and its log is flushed.
pub fn revocation(bench: &Bench) -> Result<()> {
    const ROW: &str = "three nodes";
    let _etcd = Etcd::start(bench, "revocation")?;
    let nodes = ["one", "two", "three"]
        .iter()
        .map(|name| member(bench, name))
        .collect::<Result<Vec<_>>>()?;
    let ends = nodes
        .iter()
        .map(|node| Ok((bench.confined_by(node, "fleet", "")?, Api::connect(node, "fleet")?)));
    let mut ends = ends.collect::<Result<Vec<_>>>()?;
    let connect = Job::Net(client::Job::new(Work::Open, 1, GRANTED.address, PLAIN_PORT));
    let mut once = |turn: usize| {
        for (worker, api) in &mut ends {
            let pass =
                api.issue_for(json!({"net": format!("{}:{PLAIN_PORT}", GRANTED.address)}), 9)?;
            api.present(&pass)?;
            worker.run(&connect)?;
        }
        let (seconds, reply) =
            time(|| ends[turn % 3].1.post("/v1/revocations", r#"{"epoch":null}"#))?;
        ensure!(confirmed(&reply)? == 3, "not all nodes confirmed: {reply}");
        ensure!(
            ends.iter_mut().all(|(worker, _)| worker.run(&connect).is_err()),
            "a revoked pass still works"
        );
        Ok(seconds)
    };
    let samples = interleave(1, |_| (0..30).map(&mut once).collect())?;
    let title = "fleet-revocation: from the call until every node has confirmed";
    Table::print(title, None, [ROW].into_iter().zip(samples)).tail_target(ROW, 0.050);
    Ok(())
}

fn member(bench: &Bench, name: &str) -> Result<Node> {
    let node = bench
        .another_node(name, &format!("[fleet]\nname = '{name}'\nendpoints = {ENDPOINTS:?}"))?;
    host::wait_until(
        "contact with etcd",
        || Ok(host::output(&mut node.command("health")).is_ok()),
    )?;
    Ok(node)
}

fn confirmed(reply: &str) -> Result<usize> {
    Ok(serde_json::from_str::<Value>(reply)?["nodes"]["confirmed"].as_array().map_or(0, Vec::len))
}
