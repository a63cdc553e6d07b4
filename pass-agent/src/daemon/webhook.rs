//! Tells the configured URLs of each new review item. One that answers with a signed ruling decides
//! it, as an outside verifier does. Any other answer, or none, decides nothing.

use std::{rc::Rc, sync::LazyLock, time::Duration};

use anyhow::Result;
use pass_common::{pass, statement::Statement};
use tokio::{sync::Semaphore, task::spawn_blocking};
use ureq::tls::{RootCerts, TlsConfig};

use crate::{api::Flows, protocol::Ruled};

/// How long to wait before each attempt.
const ATTEMPTS: [Duration; 4] =
    [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(10), Duration::from_mins(1)];
static AT_ONCE: Semaphore = Semaphore::const_new(16);

pub static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(crate::gateway::provider())
        .build();
    ureq::Agent::config_builder()
        .timeout_global(Some(Duration::from_secs(30)))
        .max_redirects(0)
        .tls_config(tls)
        .build()
        .into()
});

pub async fn notify(flows: Rc<Flows>, url: String, signed: Statement) {
    let body = serde_json::to_vec(&signed).expect("a statement is plain JSON");
    for pause in ATTEMPTS {
        tokio::time::sleep(pause).await;
        let (_turn, url, body) = (AT_ONCE.acquire().await, url.clone(), body.clone());
        match spawn_blocking(move || post(&url, &body)).await.map_err(Into::into).flatten() {
            Ok(answer) => {
                if let Ok(ruling) = Statement::parse(&answer)
                    && let Err(error) = flows.rule(Ruled::Signed(ruling)).await
                {
                    tracing::warn!("a webhook's ruling does not count: {error:#}");
                }
                return;
            }
            // Not the URL, which often holds a secret.
            Err(error) => tracing::warn!("a webhook was not told of a review: {error}"),
        }
    }
}

fn post(url: &str, body: &[u8]) -> Result<Vec<u8>> {
    let mut response = AGENT.post(url).content_type("application/json").send(body)?;
    Ok(response
        .body_mut()
        .with_config()
        .limit(pass::MAX_SIZE as u64)
        .read_to_vec()
        .unwrap_or_default())
}
