//! What the EVM adapter derives from transactions and their calldata.

use proptest::prelude::*;
use rust_decimal::Decimal;
use serde_json::{Value, json};

use crate::{
    adapters::{call, derive},
    http::{JSON, request},
};

const TOKEN: &str = "0x1111111111111111111111111111111111111111";
const PAYEE: &str = "0x3535353535353535353535353535353535353535";
const TRANSFER: &str = "transfer(address to, uint256 amount)";
const MIXED: &str =
    "mixed(uint8 a, int8 b, bool c, bytes4 d, (uint16, address) e, uint8[] f, bytes g)";
/// The example in EIP-155: one ether to [`PAYEE`] on chain 1.
const SIGNED: &str = "0xf86c098504a817c800825208943535353535353535353535353535353535353535880de0b6b3a76400008025\
    a028ef61340bd939bc2195fe537567866003e1a15d3c71ff63e1590620aa636276\
    a067cbe9d8997f761aecb703304b3800ccf555c9f3dc64214b297fb1966a3b6d83";

fn decode(chain_id: u64, call: &Value) -> Result<Vec<Value>, String> {
    let token = json!({"address": TOKEN, "token": {"asset": "USDC", "decimals": 6}, "function": [{"abi": MIXED}]});
    let chain = json!({"name": "chain", "kind": "evm", "url": "https://a.test/", "chain_id": chain_id, "contract": [token]});
    derive(chain, &request("POST https://a.test/", &[JSON], &call.to_string()))
}

fn send(mut transaction: Value) -> Result<Value, String> {
    transaction["from"] = PAYEE.into();
    decode(1, &call("eth_sendTransaction", json!([transaction]))).map(|mut all| all.remove(0))
}

fn call_token(data: &str) -> Result<Value, String> {
    send(json!({"to": TOKEN, "data": data}))
}

/// Each word is padded on the left.
fn calldata(abi: &str, words: &[&str]) -> String {
    let selector = abi.parse::<alloy_json_abi::Function>().unwrap().selector().to_string();
    words.iter().fold(selector, |data, word| format!("{data}{word:0>64}"))
}

fn transfer(amount: u128) -> String {
    calldata(TRANSFER, &[&PAYEE[2..], &format!("{amount:x}")])
}

proptest! {
    #![proptest_config(crate::seeded(128))]

    #[test]
    fn an_amount_is_exact_or_rounded_up(amount: u128, shift in 0..128_u32) {
        let amount = amount >> shift;
        let action = call_token(&transfer(amount)).unwrap();
        prop_assert_eq!([&action["asset"], &action["arguments"]["to"]], ["USDC", PAYEE]);
        let value: Decimal = action["value"].as_str().unwrap().parse().unwrap();
        let units = value.mantissa() as u128 * 10_u128.pow(6 - value.scale());
        if amount < 1 << 96 {
            prop_assert_eq!(units, amount);
        } else {
            prop_assert!(units >= amount || value == Decimal::MAX);
        }
    }

    #[test]
    fn calldata_that_is_longer_or_shorter_is_refused(more in "(00|[0-9a-f]{2}){1,40}", less in 1..68_usize) {
        let data = transfer(5);
        prop_assert!(call_token(&(data.clone() + &more)).is_err());
        prop_assert!(call_token(&data[..data.len() - 2 * less]).is_err());
    }
}

#[test]
fn any_dirty_byte_of_padding_is_refused() {
    let (minus_one, four_bytes) = ("f".repeat(64), format!("{:0<64}", "01020304"));
    // Each word, with the bytes of it that are padding.
    let words = [
        ("7", 0..31),
        (&minus_one, 0..31),
        ("1", 0..31),
        (&four_bytes, 4..32),
        ("107", 0..30),
        (&PAYEE[2..], 0..12),
        ("100", 0..30),
        ("140", 0..30),
        ("1", 0..31),
        ("9", 0..31),
        ("4", 0..31),
        (&four_bytes, 4..32),
    ];
    let clean = calldata(MIXED, &words.clone().map(|(word, _)| word));
    assert_eq!(
        call_token(&clean).unwrap()["arguments"],
        json!({"a": "7", "b": "-1", "c": true, "d": "0x01020304", "e": ["263", PAYEE], "f": ["9"], "g": "0x01020304"})
    );
    for (index, (_, padding)) in words.into_iter().enumerate() {
        for byte in padding {
            let (mut dirty, at) = (clean.clone(), 10 + 64 * index + 2 * byte);
            dirty.replace_range(at..at + 2, "80");
            assert!(call_token(&dirty).is_err(), "word {index}, byte {byte}");
        }
    }
}

#[test]
fn a_signed_transaction_is_read_whole_and_for_its_own_chain() {
    let raw = |chain, raw: &str| decode(chain, &call("eth_sendRawTransaction", json!([raw])));
    let from = "0x9d8a62f656a8d1615c1294fd71e9cfb3e4855a4f";
    let expected = json!({"action": "transfer", "asset": "ETH", "value": "1", "unit": "ETH", "venue": "chain", "from": from, "arguments": {"to": PAYEE}});
    assert_eq!(raw(1, SIGNED), Ok(vec![expected]));
    assert!(raw(5, SIGNED).is_err());
    assert!(
        raw(1, &format!("{SIGNED}00")).is_err() && raw(1, &SIGNED[..SIGNED.len() - 2]).is_err()
    );
}

#[test]
fn what_could_move_value_unjudged_is_refused() {
    assert_eq!(
        send(json!({"to": PAYEE, "value": "0x1"})).unwrap()["value"],
        "0.000000000000000001"
    );
    for transaction in [
        json!({"value": "0x1"}),
        json!({"to": PAYEE, "value": "1"}),
        json!({"to": PAYEE, "Value": "0x1"}),
        json!({"to": PAYEE, "chainId": "0x5"}),
        json!({"to": PAYEE, "gas": "0x5208", "gasPrice": "0xffffffffffff"}),
        json!({"to": PAYEE, "authorizationList": []}),
        json!({"to": PAYEE, "data": transfer(1)}),
        json!({"to": TOKEN, "data": transfer(1), "value": "0x1"}),
        json!({"to": TOKEN, "data": transfer(1), "input": transfer(9)}),
        json!({"to": TOKEN, "data": calldata("burn(uint256)", &["1"])}),
    ] {
        assert!(send(transaction.clone()).is_err(), "{transaction}");
    }
    assert_eq!(decode(1, &call("eth_getBalance", json!([]))), Ok(vec![]));
    for method in ["eth_sign", "eth_signTransaction", "personal_sendTransaction"] {
        assert!(decode(1, &call(method, json!([]))).is_err(), "{method}");
    }
}
