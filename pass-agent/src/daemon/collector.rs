//! Posts the log to the configured collector: each record at least once, and in order.

use std::{path::PathBuf, thread, time::Duration};

use anyhow::{Result, ensure};

use crate::log::Shipment;

const PAUSE: Duration = Duration::from_secs(1);

pub fn start(agent: ureq::Agent, url: String, log: PathBuf) -> std::io::Result<()> {
    let ship_for_good = move || {
        let (mut shipment, mut pause) = (Shipment::resume(log.clone()), PAUSE);
        loop {
            match ship(&agent, &url, &mut shipment) {
                Ok(()) => pause = PAUSE,
                Err(error) => {
                    // Not the URL, which often holds a secret.
                    tracing::warn!("cannot ship the log yet: {error:#}");
                    (shipment, pause) =
                        (Shipment::resume(log.clone()), (2 * pause).min(30 * PAUSE));
                }
            }
            thread::sleep(pause);
        }
    };
    thread::Builder::new().name("collector".into()).spawn(ship_for_good).map(drop)
}

fn ship(agent: &ureq::Agent, url: &str, shipment: &mut Shipment) -> Result<()> {
    while let Some(batch) = shipment.next()? {
        let mut request = agent
            .post(url)
            .content_type("application/x-ndjson")
            .header("pass-agent-first", batch.first);
        if let Some(head) = &batch.head {
            request = request.header("pass-agent-head", serde_json::to_string(head)?);
        }
        let status = request.send(&batch.lines)?.status();
        ensure!(status.is_success(), "the collector answered {status}");
        shipment.acknowledge()?;
    }
    Ok(())
}
