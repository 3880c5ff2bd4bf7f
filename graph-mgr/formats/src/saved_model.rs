//! The `SavedModel` message.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use rondel_graph::{NodeDef, TensorName};
use rondel_status::{Code, Result, bail, ensure};
use rondel_tensor::{DType, PartialShape};

use crate::decode::Decoder;
use crate::model::{Asset, Model, Saver, SignatureDef, TensorInfo};
use crate::schema::{
    any, any_list, asset_file, collection_def, composite_tensor, coo_sparse, meta_graph, meta_info,
    node_list, saved_model, saver_def, signature_def, tensor_info, type_spec,
};
use crate::{keras, tensor, wire};

/// The signature in which TensorFlow 2 names the init op.
const INIT_SIGNATURE: &str = "__saved_model_init_op";
/// The collections in which TensorFlow 1 does, by precedence.
const INIT_COLLECTIONS: [&str; 2] = ["saved_model_main_op", "legacy_init_op"];

/// The collection in which TensorFlow 1 lists the assets.
const ASSET_COLLECTION: &str = "saved_model_assets";

pub(crate) fn decode(message: &[u8], folder: &Path, tags: &[&str]) -> Result<Model> {
    let (meta, tags) = choose(message, tags)?;
    let mut decoder = Decoder::default();
    let mut model = Model::from(decoder.graph(wire::bytes(meta, meta_graph::GRAPH_DEF)?)?);
    model.folder = Some(folder.into());
    model.tags = tags.into_iter().map(Into::into).collect();
    for (name, signature) in map(meta, meta_graph::SIGNATURE_DEF)? {
        model.signatures.insert(name.into(), decode_signature(signature, &mut decoder)?);
    }
    let collections = map(meta, meta_graph::COLLECTION_DEF)?;
    model.init_op = init_op(model.signatures.remove(INIT_SIGNATURE), &collections)?;
    model.assets = assets(meta, &collections, folder)?;
    model.saver = decode_saver(wire::bytes(meta, meta_graph::SAVER_DEF)?)?;

    if let Some(saver) = &model.saver {
        let index = folder.join("variables/variables.index");
        if index.exists() {
            model.variables = Some(folder.join("variables/variables"));
        } else {
            let has_variables = model.graph.nodes.iter().any(NodeDef::is_variable);
            ensure!(
                !has_variables,
                NotFound,
                "the model has variables, but {} is missing",
                index.display()
            );
        }
        let is_from_tensorflow_2 = wire::optional(meta, meta_graph::OBJECT_GRAPH_DEF)?.is_some();
        if is_from_tensorflow_2 {
            keras::point_saver_at_originals(&mut model.graph, saver);
        }
    }
    Ok(model)
}

fn init_op(
    signature: Option<SignatureDef>,
    collections: &BTreeMap<&str, &[u8]>,
) -> Result<Option<String>> {
    let mut candidates = Vec::new();
    if let Some(info) = signature.as_ref().and_then(|init| init.outputs.get(INIT_SIGNATURE)) {
        candidates.push(info.name.as_str());
    }
    for name in INIT_COLLECTIONS {
        if let Some(collection) = collections.get(name) {
            let nodes = wire::bytes(collection, collection_def::NODE_LIST)?;
            candidates.push(wire::text(nodes, node_list::VALUE)?);
        }
    }
    let first = candidates.into_iter().find(|name| !name.is_empty());
    Ok(first.map(|name| TensorName::parse(name).node.into()))
}

fn assets(meta: &[u8], collections: &BTreeMap<&str, &[u8]>, folder: &Path) -> Result<Vec<Asset>> {
    let mut assets = Vec::new();
    for asset in wire::repeated(meta, meta_graph::ASSET_FILE_DEF) {
        assets.push(decode_asset(asset?, folder)?);
    }
    if assets.is_empty()
        && let Some(collection) = collections.get(ASSET_COLLECTION)
    {
        let list = wire::bytes(collection, collection_def::ANY_LIST)?;
        for packed in wire::repeated(list, any_list::VALUE) {
            assets.push(decode_asset(wire::bytes(packed?, any::VALUE)?, folder)?);
        }
    }
    Ok(assets)
}

fn decode_saver(message: &[u8]) -> Result<Option<Saver>> {
    let saver = Saver {
        filename_tensor: wire::text(message, saver_def::FILENAME_TENSOR_NAME)?.into(),
        save_tensor: wire::text(message, saver_def::SAVE_TENSOR_NAME)?.into(),
        restore_op: wire::text(message, saver_def::RESTORE_OP_NAME)?.into(),
    };
    Ok((!saver.restore_op.is_empty()).then_some(saver))
}

/// The MetaGraph with the wanted tags, and those tags.
fn choose<'a>(message: &'a [u8], wanted: &[&str]) -> Result<(&'a [u8], BTreeSet<&'a str>)> {
    let mut metas = Vec::new();
    for meta in wire::repeated(message, saved_model::META_GRAPHS) {
        let meta = meta?;
        let tags = wire::repeated(wire::bytes(meta, meta_graph::META_INFO_DEF)?, meta_info::TAGS)
            .map(|tag| wire::Value::Bytes(tag?).text());
        metas.push((meta, tags.collect::<Result<BTreeSet<_>>>()?));
    }
    ensure!(!metas.is_empty(), DataLoss, "the SavedModel holds no MetaGraph; is it truncated?");
    let sought: BTreeSet<&str> =
        if wanted.is_empty() { ["serve"].into() } else { wanted.iter().copied().collect() };
    let only = (wanted.is_empty() && metas.len() == 1).then_some(0);
    let Some(index) = only.or(metas.iter().position(|(_, tags)| *tags == sought)) else {
        let show =
            |tags: &BTreeSet<&str>| format!("[{}]", Vec::from_iter(tags.iter().copied()).join(","));
        let present: Vec<_> = metas.iter().map(|(_, tags)| show(tags)).collect();
        bail!(
            NotFound,
            "no MetaGraph has the tags {}; those present have {}",
            show(&sought),
            present.join(" and ")
        );
    };
    Ok(metas.swap_remove(index))
}

fn map(message: &[u8], number: u32) -> Result<BTreeMap<&str, &[u8]>> {
    wire::repeated(message, number).map(|entry| wire::entry(entry?)).collect()
}

fn decode_signature(message: &[u8], decoder: &mut Decoder) -> Result<SignatureDef> {
    let infos = |number| -> Result<_> {
        let mut infos = BTreeMap::new();
        for (key, message) in map(message, number)? {
            let parts = decode_parts(message)?;
            if parts.is_empty() {
                infos.insert(key.into(), decode_info(message)?);
            }
            infos.extend(parts.into_iter().map(|(part, info)| (format!("{key}.{part}"), info)));
        }
        Ok(infos)
    };
    let mut signature = SignatureDef {
        inputs: infos(signature_def::INPUTS)?,
        outputs: infos(signature_def::OUTPUTS)?,
        defaults: BTreeMap::new(),
    };
    for (key, value) in map(message, signature_def::DEFAULTS)? {
        match tensor::decode(value, &mut decoder.budget) {
            Err(foreign) if foreign.code() == Code::Unimplemented => {}
            value => {
                signature.defaults.insert(key.into(), value?);
            }
        }
    }
    Ok(signature)
}

fn decode_info(message: &[u8]) -> Result<TensorInfo> {
    let shape = wire::optional(message, tensor_info::TENSOR_SHAPE)?;
    Ok(TensorInfo {
        name: wire::text(message, tensor_info::NAME)?.into(),
        dtype: DType::from_number(wire::int(message, tensor_info::DTYPE)? as i32),
        shape: shape.map_or(Ok(PartialShape::UNKNOWN), tensor::decode_shape)?,
    })
}

/// The plain tensors that make up a sparse, ragged or other composite one, with their names.
fn decode_parts(message: &[u8]) -> Result<Vec<(String, TensorInfo)>> {
    if let Some(names) = wire::optional(message, tensor_info::COO_SPARSE)? {
        let whole = decode_info(message)?;
        let rank = whole.shape.dims().map(<[_]>::len);
        let part = |part: &str, field, dtype, dims: &[Option<usize>]| -> Result<_> {
            let name = wire::text(names, field)?.into();
            Ok((
                part.into(),
                TensorInfo { name, dtype, shape: PartialShape::new(dims.iter().copied()) },
            ))
        };
        return Ok(vec![
            part("indices", coo_sparse::INDICES_TENSOR_NAME, DType::I64, &[None, rank])?,
            part("values", coo_sparse::VALUES_TENSOR_NAME, whole.dtype, &[None])?,
            part("dense_shape", coo_sparse::DENSE_SHAPE_TENSOR_NAME, DType::I64, &[rank])?,
        ]);
    }
    let composite = wire::bytes(message, tensor_info::COMPOSITE_TENSOR)?;
    let spec = wire::bytes(composite, composite_tensor::TYPE_SPEC)?;
    let class = wire::text(spec, type_spec::TYPE_SPEC_CLASS_NAME)?;
    let mut parts = Vec::new();
    for (index, component) in wire::repeated(composite, composite_tensor::COMPONENTS).enumerate() {
        let name = match (class, index) {
            ("RaggedTensorSpec", 0) => "values".into(),
            ("RaggedTensorSpec", 1) => "row_splits".into(),
            ("RaggedTensorSpec", _) => format!("row_splits_{}", index - 1),
            ("SparseTensorSpec", 0..3) => ["indices", "values", "dense_shape"][index].into(),
            _ => index.to_string(),
        };
        parts.push((name, decode_info(component?)?));
    }
    Ok(parts)
}

fn decode_asset(message: &[u8], folder: &Path) -> Result<Asset> {
    let name = wire::text(message, asset_file::FILENAME)?;
    let inside = Path::new(name)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(inside, PermissionDenied, "the asset {name:?} lies outside the model's folder");
    Ok(Asset {
        tensor: wire::text(wire::bytes(message, asset_file::TENSOR_INFO)?, tensor_info::NAME)?
            .into(),
        path: folder.join("assets").join(name),
    })
}
