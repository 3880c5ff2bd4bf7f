//! The update rules of optimisers. Each rule is written once, for one element, and gives up to four
//! ops: on resource or reference variables, with a dense gradient or with rows of one.

use rondel_kernel::VariableGuard;

use super::variable::forward_reference;
use crate::support::args::{Ints, List};
use crate::support::cast::cast;
use crate::support::number::{Number, Real, vectorize, wide};
use crate::support::prelude::*;

/// The loop of a rule over the variable and its slots, the gradient, the scalars and the rule's
/// flag.
type Loop<T> = fn(&mut [&mut [T]], &[T], &[T], bool);

#[derive(Clone, Copy)]
struct Rule {
    name: &'static str,
    /// The arguments of the dense op, among them the variables, which come first.
    arguments: &'static str,
    variables: usize,
    /// The attribute that picks a variant of the rule, with its default.
    flag: Option<(&'static str, bool)>,
    single: Loop<f32>,
    double: Loop<f64>,
}

macro_rules! rules {
    ($($name:literal, $arguments:literal, $flag:expr, |[$($slot:ident),+], $g:ident, $scalars:pat_param, $on:pat_param| $body:block)*) => {
        [$(Rule {
            name: $name,
            arguments: $arguments,
            variables: [$(stringify!($slot)),+].len(),
            flag: $flag,
            single: rules!(@loop f32, [$($slot),+], $g, $scalars, $on, $body),
            double: rules!(@loop f64, [$($slot),+], $g, $scalars, $on, $body),
        }),*]
    };
    (@loop $T:ty, [$($slot:ident),+], $g:ident, $scalars:pat_param, $on:pat_param, $body:block) => {
        |slots, gradients, scalars, flag| {
            vectorize::<$T>(#[inline(always)] move || {
                let ([$($slot),+], &$scalars, $on) = (slots, scalars, flag) else { unreachable!("the signature fixes the counts") };
                $(let $slot = &mut $slot[..gradients.len()];)+
                let mut at = 0;
                while at < gradients.len() {
                    let $g = gradients[at];
                    $(let $slot = &mut $slot[at];)+
                    $body
                    at += 1;
                }
            })
        }
    };
}

const NESTEROV: Option<(&str, bool)> = Some(("use_nesterov", false));
const UPDATE_SLOTS: Option<(&str, bool)> = Some(("update_slots", true));

const BY_RATE: Option<(&str, bool)> = Some(("multiply_linear_by_lr", false));

const RULES: [Rule; 17] = rules! {
    "GradientDescent", "var alpha delta", None, |[var], g, [alpha], _| {
        *var -= alpha * g;
    }
    "Momentum", "var accum lr grad momentum", NESTEROV, |[var, accum], g, [lr, momentum], nesterov| {
        *accum = *accum * momentum + g;
        *var -= if nesterov { g * lr + *accum * momentum * lr } else { *accum * lr };
    }
    "KerasMomentum", "var accum lr grad momentum", NESTEROV, |[var, accum], g, [lr, momentum], nesterov| {
        *accum = *accum * momentum - g * lr;
        *var += if nesterov { *accum * momentum - g * lr } else { *accum };
    }
    "Adagrad", "var accum lr grad", UPDATE_SLOTS, |[var, accum], g, [lr], update| {
        *accum += if update { g * g } else { 0.0 };
        *var -= g * lr / accum.sqrt();
    }
    "AdagradV2", "var accum lr epsilon grad", UPDATE_SLOTS, |[var, accum], g, [lr, epsilon], update| {
        *accum += if update { g * g } else { 0.0 };
        *var -= g * lr / (accum.sqrt() + epsilon);
    }
    "Adadelta", "var accum accum_update lr rho epsilon grad", None, |[var, accum, steps], g, [lr, rho, epsilon], _| {
        *accum = *accum * rho + g * g * (1.0 - rho);
        let step = (*steps + epsilon).sqrt() / (*accum + epsilon).sqrt() * g;
        *var -= step * lr;
        *steps = *steps * rho + step * step * (1.0 - rho);
    }
    "RMSProp", "var ms mom lr rho momentum epsilon grad", None, |[var, ms, mom], g, [lr, rho, momentum, epsilon], _| {
        *ms += (g * g - *ms) * (1.0 - rho);
        *mom = *mom * momentum + g * lr / (*ms + epsilon).sqrt();
        *var -= *mom;
    }
    "CenteredRMSProp", "var mg ms mom lr rho momentum epsilon grad", None,
    |[var, mg, ms, mom], g, [lr, rho, momentum, epsilon], _| {
        *ms += (g * g - *ms) * (1.0 - rho);
        *mg += (g - *mg) * (1.0 - rho);
        *mom = *mom * momentum + g * lr / (*ms - *mg * *mg + epsilon).sqrt();
        *var -= *mom;
    }
    "Adam", "var m v beta1_power beta2_power lr beta1 beta2 epsilon grad", NESTEROV,
    |[var, m, v], g, [power1, power2, lr, beta1, beta2, epsilon], nesterov| {
        *m += (g - *m) * (1.0 - beta1);
        *v += (g * g - *v) * (1.0 - beta2);
        let direction = if nesterov { g * (1.0 - beta1) + beta1 * *m } else { *m };
        *var -= direction * (lr * (1.0 - power2).sqrt() / (1.0 - power1)) / (v.sqrt() + epsilon);
    }
    "AdamWithAmsgrad", "var m v vhat beta1_power beta2_power lr beta1 beta2 epsilon grad", None,
    |[var, m, v, peak], g, [power1, power2, lr, beta1, beta2, epsilon], _| {
        *m += (g - *m) * (1.0 - beta1);
        *v += (g * g - *v) * (1.0 - beta2);
        *peak = peak.max(*v);
        *var -= *m * (lr * (1.0 - power2).sqrt() / (1.0 - power1)) / (peak.sqrt() + epsilon);
    }
    "AdaMax", "var m v beta1_power lr beta1 beta2 epsilon grad", None,
    |[var, m, v], g, [power1, lr, beta1, beta2, epsilon], _| {
        *m += (g - *m) * (1.0 - beta1);
        *v = (beta2 * *v).max(g.abs());
        *var -= lr / (1.0 - power1) * (*m / (*v + epsilon));
    }
    "ProximalGradientDescent", "var alpha l1 l2 delta", None, |[var], g, [alpha, l1, l2], _| {
        *var = shrink(*var - alpha * g, alpha * l1) / (1.0 + alpha * l2);
    }
    "ProximalAdagrad", "var accum lr l1 l2 grad", None, |[var, accum], g, [lr, l1, l2], _| {
        *accum += g * g;
        let rate = lr / accum.sqrt();
        *var = shrink(*var - rate * g, rate * l1) / (1.0 + rate * l2);
    }
    "Ftrl", "var accum linear grad lr l1 l2 lr_power", BY_RATE,
    |[var, accum, linear], g, [lr, l1, l2, power], by_rate| {
        follow_the_leader([var, accum, linear], g, [lr, l1, l2, 0.0, power], by_rate);
    }
    "FtrlV2", "var accum linear grad lr l1 l2 l2_shrinkage lr_power", BY_RATE,
    |[var, accum, linear], g, [lr, l1, l2, shrinkage, power], by_rate| {
        follow_the_leader([var, accum, linear], g, [lr, l1, l2, shrinkage, power], by_rate);
    }
    "AddSign", "var m lr alpha sign_decay beta grad", None,
    |[var, m], g, [lr, alpha, decay, beta], _| {
        *m = *m * beta + g * (1.0 - beta);
        *var -= lr * (alpha + decay * sign(g) * sign(*m)) * g;
    }
    "PowerSign", "var m lr logbase sign_decay beta grad", None,
    |[var, m], g, [lr, base, decay, beta], _| {
        *m = *m * beta + g * (1.0 - beta);
        *var -= lr * (base * decay * sign(g) * sign(*m)).exp() * g;
    }
};

fn sign<T: Real>(x: T) -> T {
    if x == T::ZERO { x } else { x.signum() }
}

/// Moves `x` towards zero.
fn shrink<T: Real>(x: T, by: T) -> T {
    sign(x) * (x.abs() - by).max(T::ZERO)
}

/// With `by_rate`, `linear` is kept multiplied by the learning rate.
fn follow_the_leader<T: Real>(slots: [&mut T; 3], g: T, scalars: [T; 5], by_rate: bool) {
    let [var, accum, linear] = slots;
    let [rate, l1, l2, shrinkage, power] = scalars;
    let scale = if by_rate { rate } else { T::ONE };
    let before = accum.powf(-power);
    *accum += g * g;
    let after = accum.powf(-power);
    *linear +=
        scale * (g + (shrinkage + shrinkage) * *var) - (after - before) * scale / rate * *var;
    *var = -shrink(*linear, l1 * scale) / (after * scale / rate + (l2 + l2) * scale);
}

pub(super) fn define(ops: &mut Registry) {
    for rule in RULES {
        // The forms that TensorFlow has.
        let by_reference = !matches!(rule.name, "KerasMomentum" | "AdamWithAmsgrad");
        let by_rows = !matches!(
            rule.name,
            "GradientDescent" | "Adam" | "AdamWithAmsgrad" | "AdaMax" | "AddSign" | "PowerSign"
        );
        for (resource, sparse) in [(true, false), (false, false), (true, true), (false, true)] {
            if (resource || by_reference) && (!sparse || by_rows) {
                ops.define(&signature(&rule, resource, sparse), move |spec| make(spec, rule));
            }
        }
    }
}

fn signature(rule: &Rule, resource: bool, sparse: bool) -> String {
    let (kind, variable, output) =
        if resource { ("Resource", "resource", "") } else { ("", "ref T", " -> (out: ref T)") };
    let (form, indices, index_type) =
        if sparse { ("Sparse", ", indices: Tindices", ", Tindices: type") } else { ("", "", "") };
    let typed =
        |(at, name)| format!("{name}: {}", if at < rule.variables { variable } else { "T" });
    let inputs = rule.arguments.split(' ').enumerate().map(typed).collect::<Vec<_>>().join(", ");
    let name = rule.name;
    let inputs = if sparse { inputs.replace("delta", "grad") } else { inputs };
    let inputs = inputs.replace("grad: T", &format!("grad: T{indices}"));
    let flag =
        rule.flag.map_or(String::new(), |(flag, default)| format!(", {flag}: bool = {default}"));
    let attrs = format!("T: type{index_type}, use_locking: bool = false{flag}");
    format!("stateful {kind}{form}Apply{name}({inputs}){output} {{ {attrs} }}")
}

/// Where a node's inputs are.
struct Inputs {
    dtype: DType,
    variables: usize,
    gradient: usize,
    indices: Option<usize>,
    scalars: List<usize>,
    flag: bool,
}

fn make(spec: &KernelSpec, rule: Rule) -> Made {
    let arguments = &spec.node().signature().inputs;
    let variables = rule.variables;
    let find = |name| arguments.iter().position(|argument| argument.name == name);
    let gradient = find("grad").unwrap_or(arguments.len() - 1);
    let indices = find("indices");
    let scalars = (variables..arguments.len())
        .filter(|&index| index != gradient && Some(index) != indices)
        .collect();
    let flag = rule.flag.map_or(Ok(false), |(flag, _)| spec.attr(flag))?;
    let inputs = Inputs { dtype: spec.attr("T")?, variables, gradient, indices, scalars, flag };
    match wide(inputs.dtype) {
        DType::F32 => kernel(move |context| inputs.run(context, rule.single)),
        DType::F64 => kernel(move |context| inputs.run(context, rule.double)),
        _ => Err(spec.unsupported(inputs.dtype)),
    }
}

impl Inputs {
    fn run<T: Number>(&self, context: &mut Context, rule: Loop<T>) -> Result<()> {
        match self.variables {
            1 => self.update(context, &mut context.lock_variables([0])?, rule),
            2 => self.update(context, &mut context.lock_variables([0, 1])?, rule),
            3 => self.update(context, &mut context.lock_variables([0, 1, 2])?, rule),
            _ => self.update(context, &mut context.lock_variables([0, 1, 2, 3])?, rule),
        }?;
        forward_reference(context);
        Ok(())
    }

    fn update<T: Number>(
        &self,
        context: &Context,
        variables: &mut [VariableGuard],
        rule: Loop<T>,
    ) -> Result<()> {
        let shape = variables[0].value()?.shape().clone();
        for variable in &*variables {
            let value = variable.value()?;
            ensure!(
                value.dtype() == self.dtype,
                InvalidArgument,
                "a variable is {}, not {}",
                value.dtype(),
                self.dtype
            );
            args::expect_shape(value, "each slot", &shape)?;
        }
        if self.dtype == T::DTYPE {
            let slots = variables.iter_mut().map(|variable| variable.value_mut()?.as_mut_slice());
            return self.apply(
                context,
                &shape,
                slots.collect::<Result<_>>()?,
                context.input(self.gradient),
                rule,
            );
        }
        let widen = |tensor: &Tensor| cast(context, tensor.clone(), T::DTYPE);
        let mut values: Vec<Tensor> =
            variables.iter().map(|variable| widen(variable.value()?)).collect::<Result<_>>()?;
        let slots = values.iter_mut().map(Tensor::as_mut_slice).collect::<Result<_>>()?;
        self.apply(context, &shape, slots, &widen(context.input(self.gradient))?, rule)?;
        variables
            .iter_mut()
            .zip(values)
            .try_for_each(|(slot, value)| cast(context, value, self.dtype).map(|it| slot.set(it)))
    }

    fn apply<T: Number>(
        &self,
        context: &Context,
        shape: &Shape,
        mut slots: List<&mut [T]>,
        gradient: &Tensor,
        rule: Loop<T>,
    ) -> Result<()> {
        let scalar = |input: &Tensor| {
            input.as_scalar().map_or_else(|| cast(context, input.clone(), T::DTYPE)?.item(), Ok)
        };
        let scalars: List<T> = self
            .scalars
            .iter()
            .map(|&index| scalar(context.input(index)))
            .collect::<Result<_>>()?;
        let Some(indices) = self.indices.map(|index| context.input(index)) else {
            args::expect_shape(gradient, "the gradient", shape)?;
            rule(&mut slots, gradient.as_slice()?, &scalars, self.flag);
            return Ok(());
        };
        let Some((&rows, run)) = shape.split_first() else {
            bail!(InvalidArgument, "a scalar variable has no rows")
        };
        args::expect_shape(
            gradient,
            "the gradient",
            &args::joined(&[&args::dims::<1>(indices, "the indices")?, run])?,
        )?;
        let indices = Ints::of(indices)?;
        let width = run.iter().product::<usize>();
        (0..indices.len()).try_for_each(|at| indices.index(at, rows).map(drop))?;
        for (row, gradient) in indices.iter().zip(gradient.as_slice()?.chunks_exact(width.max(1))) {
            let mut slots: List<_> =
                slots.iter_mut().map(|slot| &mut slot[row as usize * width..]).collect();
            rule(&mut slots, gradient, &scalars, self.flag);
        }
        Ok(())
    }
}
