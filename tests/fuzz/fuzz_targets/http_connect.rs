//! The request that an application sends to `connect --socks` as to an HTTP proxy.

#![no_main]

#[path = "../../../guest-driver/proxy/src/socks/http_connect.rs"]
#[expect(dead_code, reason = "only the parser is run")]
mod http_connect;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for bytes in [bytes, &[b"CONNECT a:1 HTTP/1.1\r\n", bytes].concat()] {
        if let Ok(Some(request)) = http_connect::parse(bytes) {
            // The head is the shortest start that parses, so no byte of the destination's is taken for it.
            let head = bytes.strip_suffix(request.early_data).unwrap();
            assert_eq!(http_connect::parse(head).unwrap().unwrap().target, request.target);
            assert_eq!(http_connect::parse(&head[..head.len() - 1]), Ok(None));
        }
    }
});
