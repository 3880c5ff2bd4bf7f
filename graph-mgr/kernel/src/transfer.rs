use rondel_graph::Node;
use rondel_rendezvous::Key;
use rondel_status::Result;

/// The key of a Send or a Recv, outside loops.
pub fn transfer_key(node: &Node) -> Result<Key> {
    let attrs = &node.attrs;
    let incarnation = attrs.get::<i64>("send_device_incarnation")?.cast_unsigned();
    Ok(Key::new(
        attrs.get("send_device")?,
        incarnation,
        attrs.get("recv_device")?,
        attrs.get("tensor_name")?,
    ))
}
