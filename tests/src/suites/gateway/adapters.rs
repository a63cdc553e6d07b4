//! Declared APIs, and EVM transactions against a real node.

use std::process::{Command, Stdio};

use pass_tests::{Cgroup, Run, Test, guest, test, wait_until};
use serde_json::{Value, json};

use super::lab::{CURL, Lab};
use crate::suites::names::rig::network;

pub fn tests() -> Vec<Test> {
    vec![
        test(transfers_settle_within_their_limits_and_no_others_reach_the_node)
            .on_any_kernel()
            .deadline(400),
        test(refunds_keep_to_their_limits_and_more_takes_an_approval).on_any_kernel(),
    ]
}

fn refunds_keep_to_their_limits_and_more_takes_an_approval() {
    let lab = Lab::new().with_node(
        "[[adapter]]\nname = 'shop'\nkind = 'api'\nurl = 'https://HOST/v1/*'\n\
         [[adapter.route]]\nrequest = 'POST /v1/orders/*/refund'\naction = 'refund'\nasset = '$1'\nvalue = '$.amount'\ndecimals = 2\nunit = 'USD'",
    );
    let rule = "action = 'refund', assets = 'or_*', venues = 'shop', limits = { unit = 'USD', reviewAbove = 50, daily = 200 }";
    let agent = lab.under(&format!("allow = [{{ {rule} }}, {{ net = 'HOST:443' }}]"));
    let refund = |args: &str| format!("https://HOST/v1/orders/or_1/refund {args}");
    let large = guest::file(format!("amount=1&x={}", "y".repeat(5 << 20)));
    for args in [
        "--json '{\"amount\":1,\"amount\":9999}'",
        "--json '{\"amount\":1,\"Amount\":9999}'",
        "--json '{\"amount\":-1}'",
        "-d 'amount=1&amount=9999'",
        "-d 'amount=1&amount[]=9999'",
        "-d amount=1 --url-query amount=9999",
        "-d '{\"amount\":9999,\"x\":\"&amount=1&\"}'",
        "-d amount=1 -H 'Content-Encoding: gzip'",
        &format!("-d @{large}"),
    ] {
        lab.refused(&agent, &refund(args), "INVALID_EXECUTION_CONTEXT");
    }
    lab.refused(&agent, "https://HOST/v1/payouts -d amount=1", "INVALID_EXECUTION_CONTEXT");
    lab.refused(
        &agent,
        "https://HOST/V1/orders/or_1/refund/ -d amount=1",
        "INVALID_EXECUTION_CONTEXT",
    );
    lab.refused(&agent, "https://HOST/v2/refund -d amount=1", "NO_PASS");
    lab.refused(&agent, "https://HOST/v1/orders/x/refund -d amount=1", "ASSET_NOT_ALLOWED");
    assert!(
        lab.refused(&agent, &refund("-d note=all"), "EVIDENCE_MISSING")["review_id"].is_string()
    );

    assert_eq!(
        lab.curl(&agent, &refund("-d amount=5000"))
            + &lab.curl(&agent, &refund("--json '{\"amount\":5000}'")),
        "okok"
    );
    lab.approve(&lab.refused(&agent, &refund("-d amount=9000"), "REVIEW_REQUIRED"));
    lab.refused(&agent, &refund("-d 'amount=9000&to=me'"), "REVIEW_REQUIRED");
    assert_eq!(lab.curl(&agent, &refund("-d amount=9000")), "ok");
    lab.refused(&agent, &refund("-d amount=1001"), "DAILY_LIMIT_EXCEEDED");
    assert_eq!(lab.curl(&agent, "https://HOST/v1/orders"), "ok");
    let got = ["amount=5000", "{\"amount\":5000}", "amount=9000"]
        .map(|body| format!("POST HOST/v1/orders/or_1/refund {body}"));
    lab.assert_got(&[&got[0], &got[1], &got[2], "GET HOST/v1/orders"]);
    assert_eq!(lab.outcomes(&agent).len(), 8);

    let unlisted =
        lab.under("allow = [{ action = 'refund', assets = '*' }, { http = 'GET https://HOST/*' }]");
    lab.refused(&unlisted, &refund("-d amount=1"), "ACTION_MISMATCH");
}

fn transfers_settle_within_their_limits_and_no_others_reach_the_node() {
    // The first of anvil's own accounts, and addresses that nobody has.
    const SENDER: &str = "0xf39Fd6e51aad88F6F4ce6aB8827279cffFb92266";
    let [payee, stranger, token] = ["aA", "bb", "cc"].map(|byte| format!("0x{}", byte.repeat(20)));
    let lab = Lab::new().with_node(&format!(
        "[[adapter]]\nname = 'chain'\nkind = 'evm'\nurl = 'http://ADDRESS:8545/'\nchain_id = 31337\n\
         [[adapter.contract]]\naddress = '{token}'\ntoken = {{ asset = 'USDC', decimals = 6 }}\n\
         [[adapter.contract.function]]\nabi = 'stake(uint256 amount, uint8 months)'\nvalue = 'amount'"
    ));
    let mut anvil = Cgroup::create().command(&guest::cached("anvil/anvil"));
    network::far(|| {
        anvil.args(["--host", &lab.rig.address]).stdout(Stdio::null()).spawn().map(drop).unwrap()
    });
    let call = |method: &str, params: Value| json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    let args = |body: &Value| lab.spell(&format!("http://ADDRESS:8545/ --json '{body}'"));
    let direct =
        |body: Value| Command::new("sh").arg("-c").arg(format!("{CURL} {}", args(&body))).reply();
    wait_until("anvil serves", || direct(call("eth_chainId", json!([]))).code == 0);
    let ask = |method, params| direct(call(method, params)).json()["result"].clone();
    let signed = |to: &str, milli_ether: u128, data: &str, nonce: u8| {
        let (value, nonce) =
            (format!("{:#x}", milli_ether * 10_u128.pow(15)), format!("{nonce:#x}"));
        let transaction = json!({"from": SENDER, "to": to, "value": value, "data": data, "nonce": nonce, "gas": "0x20000", "maxFeePerGas": "0x100000000", "maxPriorityFeePerGas": "0x1"});
        call("eth_sendRawTransaction", json!([ask("eth_signTransaction", json!([transaction]))]))
    };

    let agent = lab.under(&format!(
        "venues = 'chain'\n\
         [[allow]]\naction = 'transfer'\nassets = 'ETH'\narguments = {{ to = '{payee}' }}\nlimits = {{ unit = 'ETH', perTransaction = 1, daily = 1.5 }}\n\
         [[allow]]\naction = ['transfer', 'approve', 'stake']\nassets = 'USDC'\nlimits = {{ unit = 'USDC', perTransaction = 100 }}"
    ));
    let settles = |body: Value| {
        let hash =
            serde_json::from_str::<Value>(&lab.curl(&agent, &args(&body))).unwrap()["result"]
                .clone();
        wait_until("it is mined", || {
            ask("eth_getTransactionReceipt", json!([hash]))["status"] == "0x1"
        });
    };
    let refused = |body: Value, reason: &str| {
        let reply = lab
            .script(&agent, &format!("{CURL} --fail-with-body {}", args(&body)))
            .reply()
            .exits(22)
            .json();
        assert_eq!(reply.get(0).unwrap_or(&reply)["error"]["data"]["reason"], reason, "{reply}");
    };
    let erc_20 =
        |selector: &str, amount: &str| format!("0x{selector}{:0>64}{amount:0>64}", &stranger[2..]);
    let dollars = |count: u64| format!("{:x}", count * 1_000_000);

    refused(signed(&payee, 1001, "0x", 0), "TX_LIMIT_EXCEEDED");
    refused(signed(&stranger, 1, "0x", 0), "ACTION_NOT_ALLOWED");
    refused(
        json!([signed(&payee, 800, "0x", 0), signed(&payee, 800, "0x", 1)]),
        "DAILY_LIMIT_EXCEEDED",
    );
    settles(signed(&payee, 1000, "0x", 0));
    refused(signed(&payee, 501, "0x", 1), "DAILY_LIMIT_EXCEEDED");
    refused(
        call(
            "eth_sendTransaction",
            json!([{"from": SENDER, "to": payee, "value": "0xde0b6b3a7640000"}]),
        ),
        "DAILY_LIMIT_EXCEEDED",
    );
    refused(signed(&token, 0, &erc_20("a9059cbb", &dollars(101)), 1), "TX_LIMIT_EXCEEDED");
    refused(signed(&token, 0, &erc_20("095ea7b3", &"f".repeat(64)), 1), "TX_LIMIT_EXCEEDED");
    for body in [
        signed(&token, 0, "0xdeadbeef", 1),
        signed(&token, 0, &(erc_20("a9059cbb", "1") + "00"), 1),
        signed(&token, 1, &erc_20("a9059cbb", "1"), 1),
        signed(&stranger, 0, &erc_20("a9059cbb", "1"), 1),
        call("eth_sendRawTransaction", json!(["0x02ff"])),
        call(
            "eth_sendTransaction",
            json!([{"from": SENDER, "to": payee, "gas": "0x5208", "gasPrice": "0x10000000000000"}]),
        ),
        call("anvil_setBalance", json!([stranger, "0x1"])),
    ] {
        refused(body, "INVALID_EXECUTION_CONTEXT");
    }
    settles(signed(&token, 0, &erc_20("a9059cbb", &dollars(100)), 1));
    let selector = &ask("web3_sha3", json!(["0x7374616b652875696e743235362c75696e743829"]))
        .as_str()
        .unwrap()[..10]
        .to_owned();
    settles(signed(&token, 0, &format!("{selector}{:0>64}{:0>64}", dollars(5), 3), 2));

    assert!(
        lab.curl(&agent, &args(&call("eth_getBalance", json!([payee, "latest"]))))
            .contains("\"0xde0b6b3a7640000\"")
    );
    assert_eq!(ask("eth_getTransactionCount", json!([SENDER, "pending"])), "0x3");
    assert_eq!(ask("txpool_status", json!([])), json!({"pending": "0x0", "queued": "0x0"}));
    assert_eq!(ask("eth_getBalance", json!([stranger, "latest"])), "0x0");
    lab.proof(&agent);
}
