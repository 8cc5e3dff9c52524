// A worker that embeds a sentence with a BERT model, such as all-MiniLM-L6-v2, whose weights stay
// in the daemon's shared memory. It prints the mean of the last layer's outputs.
//
//     encoder CHECKPOINT HEADS TOKEN...
#include <tensord/tensord.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <iostream>
#include <numbers>
#include <numeric>
#include <stdexcept>

namespace {

using tensord::Tensor;
using tensord::VarBuilder;
using Vector = std::vector<float>;
using Sequence = std::vector<Vector>;  ///< A vector for each token.
using Span = std::span<const float>;

struct Config {
  std::int64_t vocabulary, positions, token_types, width, inner_width, heads;
};

float dot(Span a, Span b) { return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0F); }

/// sum += scale * x
void add(std::span<float> sum, Span x, float scale = 1) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += scale * x[i];
}

Span row(const Tensor& matrix, std::int64_t index) {
  if (index < 0 || index >= matrix.shape()[0]) {
    throw std::out_of_range(matrix.name() + " has no row " + std::to_string(index));
  }
  return matrix.span<float>().subspan(index * matrix.shape()[1], matrix.shape()[1]);
}

struct Linear {
  Linear(const VarBuilder& vb, std::int64_t in, std::int64_t out)
      : weight(vb.get("weight", {out, in})), bias(vb.get("bias", {out})) {}

  Vector operator()(const Vector& x) const {
    Vector y(bias.span<float>().begin(), bias.span<float>().end());
    for (std::int64_t i = 0; i < std::ssize(y); ++i) y[i] += dot(row(weight, i), x);
    return y;
  }

  Tensor weight, bias;
};

struct LayerNorm {
  LayerNorm(const VarBuilder& vb, std::int64_t width)
      : weight(vb.get("weight", {width})), bias(vb.get("bias", {width})) {}

  /// Normalises x + residual.
  Vector operator()(Vector x, Span residual) const {
    add(x, residual);
    const auto size = static_cast<float>(x.size());
    const float mean = std::reduce(x.begin(), x.end()) / size;
    for (float& value : x) value -= mean;
    const float scale = 1 / std::sqrt(dot(x, x) / size + 1e-12F);
    for (std::size_t i = 0; i < x.size(); ++i) {
      x[i] = x[i] * scale * weight.span<float>()[i] + bias.span<float>()[i];
    }
    return x;
  }

  Tensor weight, bias;
};

struct SelfAttention {
  SelfAttention(const VarBuilder& vb, const Config& config)
      : query(vb / "query", config.width, config.width),
        key(vb / "key", config.width, config.width),
        value(vb / "value", config.width, config.width),
        head_width(config.width / config.heads) {}

  Sequence operator()(const Sequence& xs) const {
    Sequence keys, values, ys;
    std::ranges::transform(xs, std::back_inserter(keys), std::cref(key));
    std::ranges::transform(xs, std::back_inserter(values), std::cref(value));
    for (const Vector& x : xs) {
      const Vector q = query(x);
      Vector& y = ys.emplace_back(q.size());
      for (std::size_t start = 0; start < q.size(); start += head_width) {
        const auto head = [&](auto& whole) { return std::span(whole).subspan(start, head_width); };
        Vector scores;
        for (const Vector& k : keys) scores.push_back(dot(head(q), head(k)));
        const float most = std::ranges::max(scores);
        for (float& score : scores) score = std::exp((score - most) / std::sqrt(head_width));
        const float total = std::reduce(scores.begin(), scores.end());
        for (std::size_t i = 0; i < xs.size(); ++i)
          add(head(y), head(values[i]), scores[i] / total);
      }
    }
    return ys;
  }

  Linear query, key, value;
  std::int64_t head_width;
};

struct Layer {
  Layer(const VarBuilder& vb, const Config& config)
      : attention(vb / "attention" / "self", config),
        project(vb / "attention" / "output" / "dense", config.width, config.width),
        first_norm(vb / "attention" / "output" / "LayerNorm", config.width),
        up(vb / "intermediate" / "dense", config.width, config.inner_width),
        down(vb / "output" / "dense", config.inner_width, config.width),
        second_norm(vb / "output" / "LayerNorm", config.width) {}

  Sequence operator()(const Sequence& xs) const {
    Sequence ys = attention(xs);
    for (std::size_t i = 0; i < xs.size(); ++i) {
      const Vector attended = first_norm(project(ys[i]), xs[i]);
      Vector inner = up(attended);
      for (float& x : inner) x *= (1 + std::erf(x / std::numbers::sqrt2_v<float>)) / 2;  // GELU
      ys[i] = second_norm(down(inner), attended);
    }
    return ys;
  }

  SelfAttention attention;
  Linear project;
  LayerNorm first_norm;
  Linear up, down;
  LayerNorm second_norm;
};

struct Embeddings {
  Embeddings(const VarBuilder& vb, const Config& config)
      : words(vb.get("word_embeddings.weight", {config.vocabulary, config.width})),
        positions(vb.get("position_embeddings.weight", {config.positions, config.width})),
        types(vb.get("token_type_embeddings.weight", {config.token_types, config.width})),
        norm(vb / "LayerNorm", config.width) {}

  Vector operator()(std::int64_t token, std::int64_t position) const {
    const Span word = row(words, token);
    Vector x(word.begin(), word.end());
    add(x, row(types, 0));
    return norm(x, row(positions, position));
  }

  Tensor words, positions, types;
  LayerNorm norm;
};

struct Encoder {
  Encoder(const VarBuilder& vb, const Config& config) : embeddings(vb / "embeddings", config) {
    const VarBuilder stack = vb / "encoder" / "layer";
    for (int i = 0; (stack / i).contains("output.dense.weight"); ++i) {
      layers.emplace_back(stack / i, config);
    }
  }

  Vector operator()(const std::vector<std::int64_t>& tokens) const {
    Sequence xs;
    for (const std::int64_t token : tokens) xs.push_back(embeddings(token, std::ssize(xs)));
    for (const Layer& layer : layers) xs = layer(xs);
    Vector mean(xs[0].size());
    for (const Vector& x : xs) add(mean, x, 1 / static_cast<float>(xs.size()));
    return mean;
  }

  Embeddings embeddings;
  std::vector<Layer> layers;
};

/// The shapes tell all but the number of heads.
Config read_config(const tensord::Checkpoint& checkpoint, std::int64_t heads) {
  const auto rows = [&](const std::string& name) { return checkpoint.info(name).shape.at(0); };
  const Config config{.vocabulary = rows("embeddings.word_embeddings.weight"),
                      .positions = rows("embeddings.position_embeddings.weight"),
                      .token_types = rows("embeddings.token_type_embeddings.weight"),
                      .width = rows("embeddings.LayerNorm.weight"),
                      .inner_width = rows("encoder.layer.0.intermediate.dense.weight"),
                      .heads = heads};
  if (heads < 1 || config.width % heads != 0) {
    throw std::invalid_argument("HEADS must divide the width, " + std::to_string(config.width));
  }
  return config;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4) {
    std::cerr << "usage: encoder CHECKPOINT HEADS TOKEN...\n";
    return 2;
  }
  try {
    const tensord::Checkpoint checkpoint = tensord::Client::connect().open(argv[1]);
    const Encoder encoder(VarBuilder(checkpoint, tensord::DType::f32),
                          read_config(checkpoint, std::stoll(argv[2])));
    std::vector<std::int64_t> tokens;
    for (int i = 3; i < argc; ++i) tokens.push_back(std::stoll(argv[i]));
    for (const float value : encoder(tokens)) std::cout << value << '\n';
  } catch (const std::exception& error) {
    std::cerr << "encoder: " << error.what() << '\n';
    return 1;
  }
}
